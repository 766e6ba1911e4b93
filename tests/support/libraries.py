"""A script that imports this first loads torch and Transformers as fast as a recipe does."""

from shardtune.startup import importing_torch

with importing_torch():
    import shardtune.run.context  # noqa: F401
