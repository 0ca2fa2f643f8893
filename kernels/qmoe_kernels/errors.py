"""The one exception that qmoe raises for bad input."""


class QmoeError(ValueError):
    """Input that qmoe cannot use. The message names the cause."""
