"""The loop, the ranks that run it, and what a run leaves and shows."""
