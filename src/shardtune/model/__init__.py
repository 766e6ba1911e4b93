"""Loading, adapters and quantisation; the fast attention, loss and adapter layers."""
