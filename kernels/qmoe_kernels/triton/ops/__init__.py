"""The ops, as sequences of launches."""
