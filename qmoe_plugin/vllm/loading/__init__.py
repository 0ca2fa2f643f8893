"""Loading a vLLM model, by tracing its own `load_weights`, and reloading it while it runs."""
