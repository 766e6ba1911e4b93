"""What happens around the steps: evaluation, averaging, logging, checkpoints and stopping."""
