"""The import path through which `sources/hub.py` reaches the atomic write."""

from shardtune.output.atomic import written_aside

__all__ = ["written_aside"]
