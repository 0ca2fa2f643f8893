"""The formats that can be written, and which one a model gets."""

from collections.abc import Callable, Collection

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.schemes import FP8_BLOCK
from qmoe_plugin.checkpoint.contents import Contents
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.compressed_tensors import CompressedTensorsWriter
from qmoe_plugin.checkpoint.writers.fp8 import Fp8Writer
from qmoe_plugin.checkpoint.writers.mlx import MlxWriter

WRITERS: dict[str, type[Writer]] = {
    kind.name: kind for kind in (CompressedTensorsWriter, MlxWriter, Fp8Writer)
}


def writers_for(format: str | None, schemes: Collection[Scheme]) -> list[type[Writer]]:
    """The named format, or else those to try for these schemes, the most widely read first."""
    if format is None:
        # transformers reads block FP8 experts only in the fp8 format.
        return [*([Fp8Writer] if FP8_BLOCK in schemes else []), CompressedTensorsWriter, MlxWriter]
    if format not in WRITERS:
        raise QmoeError(f"unknown format {format!r}; use one of {', '.join(WRITERS)}")
    return [WRITERS[format]]


def first_that_holds(kinds: list[type[Writer]], build: Callable[[type[Writer]], Writer]) -> Writer:
    """The first writer that passes its check. If none does, the error has each one's reason."""
    reasons = []
    for kind in kinds:
        writer = build(kind)
        try:
            writer.check()
            return writer
        except QmoeError as error:
            reasons.append(str(error))
    raise QmoeError(". ".join(reasons))


def choose_writer(contents: Contents, format: str | None = None) -> Writer:
    return first_that_holds(writers_for(format, contents.schemes), lambda kind: kind(contents))
