"""What the data tools report."""
