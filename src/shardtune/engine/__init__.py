"""The training loop, its state, and the interface of its callbacks."""
