"""What every recipe does before and after the training loop, and the dry run."""
