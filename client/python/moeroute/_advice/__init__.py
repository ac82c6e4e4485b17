"""Which placement of the experts is quickest, for a load, a batch size and a GPU."""
