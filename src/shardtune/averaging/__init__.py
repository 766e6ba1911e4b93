"""Stochastic Weight Averaging (SWA): snapshots, exact averages of adapters, and BatchNorm's statistics."""
