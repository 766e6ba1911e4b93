"""Running on a SLURM cluster. Nothing here imports torch."""
