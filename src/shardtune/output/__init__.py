"""A run's folder: atomic writes, its lock, its checkpoint directories and its history. Imports no torch."""
