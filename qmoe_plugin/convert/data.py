"""Which text a conversion calibrates on, if any."""

import importlib.util
import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from qmoe_kernels import QmoeError, Scheme
from qmoe_kernels.schemes import affine
from qmoe_plugin.checkpoint import Checkpoint
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.convert.plan import Options, planned_weights
from qmoe_plugin.evaluate.footprint import memory_of
from qmoe_plugin.evaluate.running import matrix_count
from qmoe_plugin.evaluate.text import CALIBRATION_SAMPLE, has_tokenizer

BUILTIN, OWN, NONE = "builtin", "self", "none"

_MOST_HOURS = 1
_NANOSECONDS_FOR_A_WEIGHT = 60
_NANOSECONDS_FOR_EACH_OF_ITS_COLUMNS = 0.03
_CORES_LIKE_A_GPU = 64
_COPIES_OF_THE_MOMENTS = 6


@dataclass(frozen=True)
class Data:
    """A `text` file, the model's `own` text, or neither.

    Unless it was `asked` for, a calibration that fails gives way to rounding without data.
    """

    text: Path | None = None
    own: bool = False
    asked: bool = True

    def __bool__(self) -> bool:
        return self.own or self.text is not None


def asked_for(calibration: str | os.PathLike[str] | None, options: Options) -> Data | None:
    """What `--calibrate` says, if it is given."""
    if calibration is None or calibration == NONE:
        return None if calibration is None else Data()
    if not options.search:
        raise QmoeError("--calibrate searches each block's scale, so it cannot go with --no-search")
    if calibration in (BUILTIN, OWN):
        return Data(own=True) if calibration == OWN else Data(CALIBRATION_SAMPLE)
    if not (text := Path(calibration)).expanduser().exists() or text.expanduser().is_dir():
        raise QmoeError(f"there is no text file {text}; give a path, `{BUILTIN}`, `{OWN}` or `{NONE}`")
    return Data(text)


def check_data(data: Data, writer: Writer) -> None:
    weights = planned_weights(writer)
    static = next((weight for weight in weights if weight.needs_input_scale), None)
    if static and not (data and data.asked):
        raise QmoeError(f"{static.input_scheme} activations have a stored scale, so they need --calibrate")
    if data and not static and not any(weight.is_rounded for weight in weights):
        raise QmoeError("--calibrate has nothing to do: every weight keeps the source's codes")


def by_default(
    checkpoint: Checkpoint, writer: Writer | None, options: Options, is_known: bool
) -> tuple[Data, list[str]]:
    """The built-in text, unless it would gain nothing or is out of reach. A note then says why.

    There is no `writer` under a budget, which may round any matrix.
    """
    rounded = [x for x in planned_weights(writer) if x.is_rounded] if writer else checkpoint.matrices()
    if not options.search or (writer and all(weight.scheme.bits == 8 for weight in rounded)):
        return Data(), []
    device = torch.device(options.device)
    hours = _seconds([weight.shape for weight in rounded], device) / 3600
    if importlib.util.find_spec("transformers") is None or not is_known:
        reason = "transformers cannot run the model here"
    elif not has_tokenizer(checkpoint.folder):
        reason = "the model has no tokenizer"
    elif 4 * _COPIES_OF_THE_MOMENTS * max(weight.shape[1] for weight in rounded) ** 2 > memory_of(device) / 2:
        reason = f"calibration could run out of memory; `--calibrate {BUILTIN}` tries it anyway"
    elif hours > _MOST_HOURS:
        reason = f"calibration would take about {hours:.1f} hours; `--calibrate {BUILTIN}` does it anyway"
    else:
        return Data(CALIBRATION_SAMPLE, asked=False), []
    return Data(), [without_data(reason)]


def copy_of(checkpoint: Checkpoint, device: torch.device) -> tuple[Scheme, int]:
    """The scheme of the copy that writes a model's own text, and about how many bytes that takes."""
    count = matrix_count(checkpoint)
    bits = 8 if count < memory_of(device) / 3 else 4
    return affine(bits, 64), count * (bits + 1) // 8


def without_data(reason: str) -> str:
    return f"the weights are rounded without data: {reason}"


def _seconds(shapes: list[tuple[int, int]], device: torch.device) -> float:
    """A rough time for the built-in text. Nothing is measured, so that a resumed job decides as it did."""
    cores = torch.get_num_threads() if device.type == "cpu" else _CORES_LIKE_A_GPU
    each = _NANOSECONDS_FOR_A_WEIGHT, _NANOSECONDS_FOR_EACH_OF_ITS_COLUMNS
    return sum(rows * width * (each[0] + each[1] * width) for rows, width in shapes) / 1e9 / math.sqrt(cores)
