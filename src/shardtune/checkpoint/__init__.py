"""Writing and reading checkpoints, and deciding whether one may be resumed."""
