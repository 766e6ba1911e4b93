"""Submitting a run to SLURM."""
