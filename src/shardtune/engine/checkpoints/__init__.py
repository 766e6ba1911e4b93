"""Checkpoints that know no topology: their files, what they must agree with, and when they are saved and resumed."""
