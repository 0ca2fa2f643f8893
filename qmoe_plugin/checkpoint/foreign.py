"""Formats that belong to other engines. Each is refused by name, with what to use instead."""

import re
from collections.abc import Iterable
from typing import NoReturn

from qmoe_kernels import QmoeError

_ENGINES = {
    "GGUF": "llama.cpp",
    "bitsandbytes": "transformers and bitsandbytes",
    "EXL3": "ExLlamaV3",
    "EXL2": "ExLlamaV2",
}
_TENSORS = {
    "bitsandbytes": re.compile(r"\.(SCB|weight\.(absmax|quant_state\.bitsandbytes\w+))$"),
    "EXL3": re.compile(r"\.trellis$"),
    "EXL2": re.compile(r"\.q_invperm$"),
}


def _refuse(subject: str, format: str) -> NoReturn:
    raise QmoeError(
        f"{subject} is {format}, which qmoe does not read; run it with {_ENGINES[format]}, or use the "
        "model's FP8, NVFP4, AWQ, GPTQ or MLX release, or its float checkpoint with a recipe or "
        "`qmoe convert`"
    )


def refuse_method(method: str) -> None:
    for format in _ENGINES:
        if method.startswith(format.lower()):
            _refuse("the `quant_method` in config.json", format)


def refuse_tensors(names: Iterable[str]) -> None:
    """For files whose config says nothing of them."""
    for name in names:
        for format, pattern in _TENSORS.items():
            if pattern.search(name):
                _refuse(name, format)


def refuse_gguf(label: str, files: Iterable[str]) -> None:
    if found := sorted(name for name in files if name.lower().endswith(".gguf")):
        _refuse(found[0] if label.endswith(found[0]) else f"{found[0]} in {label}", "GGUF")
