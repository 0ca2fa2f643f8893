"""Experts behind a cache: a few slots in fast memory, in front of a store that holds them all."""
