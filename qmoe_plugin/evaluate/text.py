"""Text to run a model on, as windows of token ids."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import Checkpoint
from qmoe_plugin.checkpoint.config import check_count, explained, text_config

CALIBRATION_SAMPLE = Path(__file__).parent / "samples" / "calibration.txt"
EVALUATION_SAMPLE = Path(__file__).parent / "samples" / "evaluation.txt"

MAX_TOKENS = 2**20

_WINDOW = 512
_LONGEST_TOKEN = 16
"""Characters read for each token wanted, so that a huge file costs no more than a small one."""

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "tekken.json", "*.model")


@dataclass(frozen=True)
class Windows:
    """`ids` is [windows, length]. `as_bytes` says that they are bytes, for want of a tokenizer."""

    ids: Tensor
    as_bytes: bool


def check_tokens(limit: int) -> None:
    check_count("--tokens", limit, 2, MAX_TOKENS)


def has_tokenizer(folder: Path | None) -> bool:
    return folder is not None and any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def load_tokenizer(folder: Path | None) -> Any:
    from transformers import AutoTokenizer

    with explained(f"the tokenizer in {folder} cannot be loaded"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def window_length(checkpoint: Checkpoint) -> int:
    return max(2, min(_WINDOW, text_config(checkpoint.config).get("max_position_embeddings") or _WINDOW))


def read_windows(path: Path, checkpoint: Checkpoint, limit: int, window: int | None = None) -> Windows:
    """Up to `limit` tokens from the start of a UTF-8 file, in equal windows: by default, of at most 512.

    A model with no tokenizer, such as a random one for tests, takes a built-in sample as bytes.
    """
    text = _read_text(path, limit * _LONGEST_TOKEN)
    config, folder = text_config(checkpoint.config), checkpoint.folder
    as_bytes = not has_tokenizer(folder)
    if as_bytes and path not in (CALIBRATION_SAMPLE, EVALUATION_SAMPLE):
        raise QmoeError(f"{folder} has no tokenizer, so it cannot be run on {path}")
    size = config.get("vocab_size", 256)
    start, ids = ([], [byte % size for byte in text.encode()]) if as_bytes else _encode(text, folder)
    ids = ids[:limit]
    if len(ids) < 2:
        raise QmoeError(f"{path} is too short: it has {len(ids)} token{'s' * (not ids)}")
    room = (window or window_length(checkpoint)) - len(start)
    count = len(ids) // room if window else math.ceil(len(ids) / room)
    length = room if window else len(ids) // count
    windows = [start + ids[n * length : (n + 1) * length] for n in range(count)]
    return Windows(torch.tensor(windows, dtype=torch.int64).view(count, len(start) + length), as_bytes)


def _read_text(path: Path, characters: int) -> str:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(characters)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise QmoeError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text.strip()


def _encode(text: str, folder: Path | None) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer starts every sequence with, and the text's own."""
    tokenizer = load_tokenizer(folder)
    start = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
    return start, tokenizer.encode(text, add_special_tokens=False, verbose=False)
