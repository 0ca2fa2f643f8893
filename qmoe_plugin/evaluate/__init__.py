"""Judging checkpoints: what they hold, and how well they predict when run a matrix at a time."""
