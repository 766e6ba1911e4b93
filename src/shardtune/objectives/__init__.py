"""What the loop minimises: for each task, a summed loss and what to divide it by."""
