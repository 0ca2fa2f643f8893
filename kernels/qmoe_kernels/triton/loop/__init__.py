"""The main loop that every matmul runs, and the parts that are passed into it."""
