"""Slots on a GPU, in front of pinned host memory."""
