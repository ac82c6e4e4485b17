"""What `moeroute.transformers` is made with."""
