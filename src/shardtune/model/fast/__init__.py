"""The fast path: faster ways to compute a model's loss, with the same gradient."""
