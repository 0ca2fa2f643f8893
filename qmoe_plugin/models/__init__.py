"""Building a transformers model around stored weights, with the caller's layers in it."""
