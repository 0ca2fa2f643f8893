"""How workers tell their engine's scheduler about the weights.

vLLM has no way back from a model to the scheduler but an exception, which ends the engine. So workers leave
small files in a folder. Its name is part of `scheduler_cls`, which reaches every process and no cache key.
"""

import os
import shutil
import sys
import traceback
import uuid
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from vllm import envs

SCHEDULER = "qmoe_plugin.vllm.scheduler.qmoe_"
INCOMPLETE = (
    "The weights are incomplete, after a reload that failed or a sleep at level 2. "
    "Call reload_weights with a whole checkpoint."
)
_TRAFFIC_BYTES = 24


def calling(kind: type) -> Any:
    """The `kind` whose method called us, if any, for hooks to which vLLM does not pass its config."""
    frames = islice(traceback.walk_stack(sys._getframe(1)), 8)  # noqa: SLF001  (Python documents it)
    return next((owner for frame, _ in frames if isinstance(owner := frame.f_locals.get("self"), kind)), None)


def ask_for_scheduler(vllm_config: Any) -> None:
    """Have the engine use our scheduler, unless the user or the model needs another."""
    if vllm_config.scheduler_config.scheduler_cls is None and vllm_config.diffusion_config is None:
        vllm_config.scheduler_config.scheduler_cls = SCHEDULER + uuid.uuid4().hex


class Board:
    """The notes of one engine, and of its data-parallel peers on the same machine."""

    def __init__(self, scheduler_cls: str, replica: int) -> None:
        self._folder = Path(envs.VLLM_RPC_BASE_PATH, scheduler_cls.rpartition(".")[2])
        self._replica, self._reloaded = replica, f"reloaded-{replica}"
        self._failed = f"failed-{replica}"

    @staticmethod
    def of(vllm_config: Any) -> "Board | None":
        """None for an engine with another scheduler."""
        name = str(vllm_config.scheduler_config.scheduler_cls)
        replica = vllm_config.parallel_config.data_parallel_index
        return Board(name, replica) if name.startswith(SCHEDULER) else None

    def post(self, rank: int, whole: bool) -> None:
        """Say that a rank's weights have changed."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        incomplete = self._folder / f"incomplete-{self._replica}-{rank}"
        (self._folder / self._reloaded if whole else incomplete).touch()
        if whole:
            incomplete.unlink(missing_ok=True)

    def _notes(self) -> list[str]:
        return os.listdir(self._folder) if os.access(self._folder, os.F_OK) else []

    def is_incomplete(self) -> bool:
        return any(note.startswith("incomplete") for note in self._notes())

    def take_reloaded(self) -> bool:
        """Whether there was a reload since the last call."""
        if reloaded := self._reloaded in self._notes():
            (self._folder / self._reloaded).unlink()
        return reloaded

    def post_failure(self, cause: str) -> None:
        """Say that a step under way has lost some experts, so that what it gives is wrong."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        (self._folder / self._failed).write_text(cause, errors="replace")

    def take_failure(self) -> str | None:
        if not os.access(note := self._folder / self._failed, os.F_OK):
            return None
        cause = note.read_text(errors="replace")
        note.unlink()
        return cause or "experts could not be read"

    def traffic_note(self, rank: int) -> np.ndarray:
        """Where a rank keeps the three counts of its expert cache."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        (note := self._folder / f"traffic-{self._replica}-{rank}").write_bytes(bytes(_TRAFFIC_BYTES))
        return np.memmap(note, np.int64)

    def traffic(self) -> dict[int, list[int]]:
        """Each replica's counts, added up over its ranks."""
        totals: dict[int, np.ndarray] = {}
        for note in self._folder.glob("traffic-*"):
            replica = int(note.name.split("-")[1])
            with suppress(OSError):
                if len(counts := note.read_bytes()) == _TRAFFIC_BYTES:
                    totals[replica] = np.frombuffer(counts, np.int64) + totals.get(replica, 0)
        return {replica: counts.tolist() for replica, counts in totals.items()}

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
