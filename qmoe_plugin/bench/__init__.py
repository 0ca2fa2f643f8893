"""Times whole MoE layers against peers and against the machine's limits."""
