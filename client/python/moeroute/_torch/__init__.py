"""What `moeroute.ops` and `moeroute.vllm_ops` are made with."""
