"""Slots in RAM, in front of files."""
