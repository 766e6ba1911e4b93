"""The row formats: how a task's records become tokens."""
