"""Tiny seeded models of each family, in float and in each dialect, with the logits that they must give."""

from tests.tiny.families import FAMILIES
from tests.tiny.write import CASES, DIALECTS, read_expected, relative_error, write_tiny

__all__ = ["CASES", "DIALECTS", "FAMILIES", "read_expected", "relative_error", "write_tiny"]
