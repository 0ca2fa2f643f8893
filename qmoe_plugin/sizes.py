"""The one unit in which qmoe shows sizes."""


def megabytes(nbytes: float) -> str:
    """A megabyte is a million bytes."""
    return f"{nbytes / 1e6:,.{1 if abs(nbytes) >= 1e6 else 3}f} MB"
