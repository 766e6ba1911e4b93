"""Merging an adapter, or an average of checkpoints, into a model that stock Transformers loads. One CPU process."""
