"""The definition of each op, in plain torch. It runs on any device, a few dequantized rows at a time."""
