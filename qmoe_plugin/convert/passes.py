"""The steps of a conversion that run the model. Each keeps its results in files, from which it resumes."""

import gc
import json
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.progress import Progress
from torch import Tensor

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import Checkpoint
from qmoe_plugin.checkpoint.config import read_json
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.files import write_text
from qmoe_plugin.convert.budget import Budget
from qmoe_plugin.convert.calibrate import Calibration
from qmoe_plugin.convert.correction import LEAST_TOKENS, CorrectingCalibration
from qmoe_plugin.convert.kept import with_files
from qmoe_plugin.convert.own_text import Author, own_text_shape
from qmoe_plugin.convert.plan import plan
from qmoe_plugin.convert.sensitivity import PASSES, measure_losses, relative_errors
from qmoe_plugin.evaluate.running import matrix_count, step
from qmoe_plugin.evaluate.text import CALIBRATION_SAMPLE, has_tokenizer, read_windows
from qmoe_plugin.loading.recipe import Recipe

_BUILT_IN_PART = 5
"""Of this many windows of a model's own text, at most one is from the built-in text."""

_TRIAL_TOKENS = 4096
_MEASURED_TOKENS = 8192
_TOKENS_AT_A_TIME = 2048


@dataclass(frozen=True)
class Passes:
    """`scratch` is a folder that outlives a kill."""

    checkpoint: Checkpoint
    device: torch.device
    scratch: Path
    progress: Progress | None

    def own_text(self, tokens: int) -> Tensor:
        """[windows, length], written by the model, but for a part from the built-in text."""
        if not has_tokenizer(self.checkpoint.folder):
            raise QmoeError(f"{self.checkpoint.folder} has no tokenizer, so it cannot write its own text")
        file, copy = self.scratch / "text.json", self.scratch / "copy"
        count, length = own_text_shape(self.checkpoint, tokens)
        built_in = read_windows(CALIBRATION_SAMPLE, self.checkpoint, tokens, length).ids[
            : count // _BUILT_IN_PART
        ]
        count -= len(built_in)
        written = read_json(file)["windows"] if file.exists() else []
        if len(written) < count:
            copy.mkdir(exist_ok=True)
            with step(self.progress, "Making a quick copy", matrix_count(self.checkpoint)) as advance:
                author = Author(self.checkpoint, self.device, copy, advance)
            with step(self.progress, "Writing text", (count - len(written)) * length) as advance:
                for windows in author.batches(count, length):
                    if windows.start == len(written):
                        written += author.write(windows, length, advance).tolist()
                        write_text(file, json.dumps({"windows": written}))
            del author
            gc.collect()  # A model's modules refer to each other.
        shutil.rmtree(copy, ignore_errors=True)
        return torch.cat([torch.tensor(written), built_in])

    def calibrated(self, writer: Writer, ids: Tensor, on_trial: bool = False) -> Writer:
        """The same plan, whose weights are rounded for the text and kept in files."""
        folder = self._trial if on_trial else self.scratch
        name, finished = "Calibrating on trial" if on_trial else "Calibrating", folder / "finished"
        writer = with_files(writer, folder)
        if not finished.exists():
            with step(self.progress, name, matrix_count(self.checkpoint)) as advance:
                kind = CorrectingCalibration if ids.numel() >= LEAST_TOKENS else Calibration
                kind(self.checkpoint, writer, ids.shape[1], self.device, advance).run(ids)
            write_text(finished, "")
        return writer

    def recipe_for(self, budget: Budget, ids: Tensor, calibrated: bool) -> Recipe:
        """Convert on trial, measure what each matrix then loses on other windows, and spend the budget."""
        errors = {}
        with step(self.progress, "Trying schemes", len(budget.open_modules)) as advance:
            for name, schemes in budget.open_modules.items():
                measured = relative_errors(budget.modules[name], schemes, budget.dtype)
                errors[name] = dict(zip(schemes, measured, strict=True))
                advance(1)
        trial = plan(self.checkpoint, budget.trial(errors), budget.options)
        self._trial.mkdir(exist_ok=True)
        if calibrated:
            shown = _spread(ids[1::2] if len(ids) > 1 else ids, _TRIAL_TOKENS)
            trial = self.calibrated(trial, shown, on_trial=True)
        else:
            trial = with_files(trial, self._trial)
        return budget.choose(self._losses(trial, _spread(ids[::2], _MEASURED_TOKENS)), errors)

    @property
    def _trial(self) -> Path:
        return self.scratch / "trial"

    def forget_trial(self) -> None:
        shutil.rmtree(self._trial, ignore_errors=True)

    def _losses(self, trial: Writer, ids: Tensor) -> dict[str, float]:
        batches, losses = ids.split(max(1, _TOKENS_AT_A_TIME // ids.shape[1])), Counter[str]()
        total = len(batches) * PASSES * matrix_count(self.checkpoint)
        with step(self.progress, "Measuring losses", total) as advance:
            for number, batch in enumerate(batches):
                if not (file := self.scratch / f"losses-{number}.json").exists():
                    found = measure_losses(self.checkpoint, trial, batch, self.device, advance, number)
                    write_text(file, json.dumps(found))
                losses.update({name: loss * len(batch) / len(ids) for name, loss in read_json(file).items()})
        return dict(losses)


def _spread(ids: Tensor, tokens: int) -> Tensor:
    """Evenly spaced windows, with up to that many tokens in all."""
    count = min(len(ids), max(1, tokens // ids.shape[1]))
    return ids[torch.linspace(0, len(ids) - 1, count).long()]
