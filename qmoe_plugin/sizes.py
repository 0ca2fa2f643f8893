"""Sizes as users give them, and the one unit in which qmoe shows them."""

import re


def megabytes(nbytes: float) -> str:
    """A megabyte is a million bytes."""
    return f"{nbytes / 1e6:,.{1 if abs(nbytes) >= 1e6 else 3}f} MB"


def parse_size(text: str) -> int:
    """Bytes, from a size such as `700MB` or `1.5 GiB`."""
    import pydantic

    from qmoe_kernels import QmoeError

    try:
        if re.fullmatch(r"\s*\d*\.?\d+\s*([kmgt]i?b?|b)\s*", text, re.IGNORECASE):
            return int(
                pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text.lower().rstrip("b ") + "b")
            )
    except (pydantic.ValidationError, OverflowError):
        pass
    raise QmoeError(f"{text!r} is not a size; give a number with a unit, such as 700MB or 1.5GiB")


def as_bytes(size: object, name: str) -> int:
    """The setting `name`, which is a number of bytes or a size with a unit."""
    from qmoe_kernels import QmoeError

    try:
        return size if type(size) is int and size >= 0 else parse_size(str(size))
    except QmoeError as error:
        raise QmoeError(f"{name}: {error}") from None
