"""A whole conversion: check everything, choose schemes, calibrate, write."""

import hashlib
import importlib.metadata
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from rich.progress import Progress
from torch import Tensor

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import Checkpoint, open_checkpoint
from qmoe_plugin.checkpoint.config import RECIPE_FILE, check_count
from qmoe_plugin.checkpoint.folder import read_headers
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.files import (
    MAX_BYTES,
    SHARD_BYTES,
    check_shard_size,
    write_config,
    write_text,
    write_weights,
)
from qmoe_plugin.checkpoint.writers.formats import writers_for
from qmoe_plugin.convert.budget import Budget, tensor_bytes
from qmoe_plugin.convert.card import CARD, PLAIN_ROUNDING, card_text
from qmoe_plugin.convert.companions import Companions, find_companions
from qmoe_plugin.convert.data import Data, asked_for, by_default, check_data, copy_of, without_data
from qmoe_plugin.convert.forecast import DryRun, description_bytes
from qmoe_plugin.convert.plan import Options, plan
from qmoe_plugin.convert.summary import Converted, summarize
from qmoe_plugin.convert.workspace import Workspace, check_destination, partial_of, workspace
from qmoe_plugin.evaluate.footprint import footprint_of
from qmoe_plugin.evaluate.running import checked_device, matrix_count, needing, step
from qmoe_plugin.evaluate.speed import decode_rate
from qmoe_plugin.evaluate.text import CALIBRATION_SAMPLE, check_tokens, read_windows
from qmoe_plugin.loading.recipe import Recipe, load_recipe
from qmoe_plugin.models.fit import check_fit, match_with_model

CALIBRATION_TOKENS = 40960

_CARD_BYTES = 2000
"""The most that a card adds to the source's."""


@dataclass(frozen=True)
class _Checked:
    """A conversion that has passed every check of headers. Under a budget, `writer` is a first guess."""

    checkpoint: Checkpoint
    hub_id: str | None
    recipe: Recipe | None
    companions: Companions
    budget: Budget | None
    writer: Writer
    data: Data
    notes: list[str]

    @property
    def tensor_bytes(self) -> int:
        return self.budget.nbytes if self.budget else tensor_bytes(self.writer)


def convert(
    source: str | Path,
    out: str | Path,
    recipe: Recipe | str | Path | None = None,
    options: Options | None = None,
    *,
    size: int | None = None,
    bits: float | None = None,
    calibration: str | Path | None = None,
    tokens: int = CALIBRATION_TOKENS,
    shard_bytes: int = SHARD_BYTES,
    revision: str | None = None,
    progress: Progress | None = None,
) -> Converted:
    """Write the model `source`, a folder or hub id, to the new folder `out`. See `qmoe convert --help`."""
    options, out = options or Options(), Path(out).expanduser().absolute()
    checked = _check(source, out, recipe, options, size, bits, calibration, tokens, shard_bytes, revision)
    checkpoint, chosen, writer = checked.checkpoint, checked.recipe, checked.writer
    budget, companions, data, ids, seen = checked.budget, checked.companions, checked.data, None, 0
    assert checkpoint.folder is not None
    options, notes = budget.options if budget else options, list(checked.notes)
    if (budget or data) and not data.own:
        with needing("transformers", "tokenizing"), _optional(data.asked or budget, notes):
            ids = read_windows(data.text or CALIBRATION_SAMPLE, checkpoint, tokens).ids
    job = {
        "source": checkpoint.identity,
        "recipe": chosen and chosen.digest,
        "set of options": [options.format, options.activations, options.search, shard_bytes],
        "budget": [size, bits],
        "text": [
            bool(data),
            data.own and tokens,
            None if ids is None else hashlib.sha256(ids.numpy().tobytes()).hexdigest(),
        ],
        "version of qmoe": importlib.metadata.version("qmoe"),
    }
    with workspace(out, job) as work:
        _check_space(work, checked.tensor_bytes + companions.nbytes)
        if ids is not None or data.own:
            with _optional(data.asked or budget, notes, work):
                chosen, writer, seen = _run_the_model(checked, options, ids, tokens, work, progress)
        with step(progress, f"Writing {writer.name}", tensor_bytes(writer)) as advance:
            indexed = any(name.endswith(".safetensors") for name in companions.files)
            write_weights(work.output, writer, shard_bytes, advance, indexed)
        written = sum(tensor.nbytes for tensor in read_headers(work.output).tensors.values())
        method = _method(options, seen, data) if chosen else None
        card = card_text(writer, written, checkpoint.folder, checked.hub_id, method)
        companions.copy_to(work.output)
        write_text(work.output / CARD, card)
        if chosen:
            write_text(work.output / RECIPE_FILE, chosen.to_yaml())
        if open_checkpoint(checkpoint.folder).identity != job["source"]:
            raise QmoeError(f"{checkpoint.folder} changed while it was being converted")
        write_config(work.output, writer)
    nbytes = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    notes = ["resumed an unfinished conversion"] * work.resumed + notes
    return summarize(chosen, writer, written, nbytes, notes)


def dry_run(
    source: str | Path,
    out: str | Path,
    recipe: Recipe | str | Path | None = None,
    options: Options | None = None,
    *,
    size: int | None = None,
    bits: float | None = None,
    calibration: str | Path | None = None,
    tokens: int = CALIBRATION_TOKENS,
    shard_bytes: int = SHARD_BYTES,
    revision: str | None = None,
) -> DryRun:
    """What `convert` would write, after the same checks. No weight is read or downloaded."""
    options, out = options or Options(), Path(out).expanduser().absolute()
    checked = _check(
        source, out, recipe, options, size, bits, calibration, tokens, shard_bytes, revision, fetch=False
    )
    writer, weights, footprint = checked.writer, checked.tensor_bytes, footprint_of(checked.checkpoint)
    nbytes = weights + description_bytes(writer, shard_bytes) + checked.companions.nbytes + _CARD_BYTES // 2
    output = summarize(checked.recipe, writer, weights, nbytes, checked.notes)
    if checked.budget:
        output = replace(output, weights={}, notes=checked.notes)
    return DryRun(
        output, footprint, footprint.fit(weights), None if checked.budget else decode_rate(writer.contents)
    )


def _check(
    source: str | Path,
    out: Path,
    recipe: Recipe | str | Path | None,
    options: Options,
    size: int | None,
    bits: float | None,
    calibration: str | Path | None,
    tokens: int,
    shard_bytes: int,
    revision: str | None,
    fetch: bool = True,
) -> _Checked:
    chosen = None if recipe is None else load_recipe(recipe)
    _check_arguments(options, size, bits)
    data = asked_for(calibration, options)
    check_tokens(tokens)
    check_shard_size(shard_bytes)
    check_destination(out)
    checkpoint = open_checkpoint(source, revision, headers_only=not fetch)
    problems, notes = match_with_model(checkpoint, must_run=False)
    check_fit(problems)
    hub_id = None if Path(source).expanduser().is_dir() else str(source)
    companions, budget = find_companions(checkpoint, hub_id if fetch else None, (out, partial_of(out))), None
    if size is not None or bits is not None:
        budget = Budget(checkpoint, chosen, options, size, bits, companions.nbytes + _CARD_BYTES)
        writer = budget.first_plan
    else:
        writer = plan(checkpoint, chosen, options)
    if data is None:
        data, reasons = by_default(checkpoint, None if budget else writer, options, is_known=not notes)
        notes = notes + reasons
    if not budget:
        check_data(data, writer)
    return _Checked(checkpoint, hub_id, chosen, companions, budget, writer, data, notes + companions.notes)


def _method(options: Options, calibration_tokens: int, data: Data) -> str:
    if calibration_tokens:
        return f"calibrated on {calibration_tokens:,} tokens{' of its own text' * data.own}"
    return "without calibration" if options.search else PLAIN_ROUNDING


def _check_arguments(options: Options, size: int | None, bits: float | None) -> None:
    writers_for(options.format, ())
    checked_device(options.device)
    if size is not None and bits is not None:
        raise QmoeError("give --size or --bits, not both")
    if size is not None:
        check_count("--size in bytes", size, 1, MAX_BYTES)
    if bits is not None and not (isinstance(bits, int | float) and 0 < bits <= 32):
        raise QmoeError(f"--bits must be above 0 and at most 32, found {bits}")
    if options.activations and (size is not None or bits is not None):
        raise QmoeError("a budget chooses among integer schemes, which take no --activations")


def _check_space(work: Workspace, needed: int) -> None:
    needed -= sum(path.stat().st_size for folder in (work.output, work.scratch) for path in folder.rglob("*"))
    if needed > (free := shutil.disk_usage(work.output).free):
        raise QmoeError(
            f"the disk of {work.output.parent} has {free / 1e6:,.0f} MB free, "
            f"and the conversion needs {math.ceil(needed / 1e6):,} MB"
        )


@contextmanager
def _optional(required: object, notes: list[str], work: Workspace | None = None) -> Iterator[None]:
    """Around a calibration that nobody asked for, unless it is `required`: its failure becomes a note."""
    try:
        yield
    except QmoeError as error:
        if required:
            raise
        notes.append(without_data(str(error)))
        if work:
            shutil.rmtree(work.scratch)
            work.scratch.mkdir()


def _run_the_model(
    checked: _Checked,
    options: Options,
    ids: Tensor | None,
    tokens: int,
    work: Workspace,
    progress: Progress | None,
) -> tuple[Recipe | None, Writer, int]:
    """The recipe, the plan and its number of calibration tokens. With no `ids`, the model writes some."""
    with needing("transformers", "a budget" if checked.budget else "--calibrate"):
        from qmoe_plugin.convert.passes import Passes

    device, output = torch.device(options.device), checked.tensor_bytes
    trial = matrix_count(checked.checkpoint) * 5 // 8 if checked.budget else 0
    copy = copy_of(checked.checkpoint, device)[1] if checked.data.own else 0
    _check_space(work, max(copy, trial, output * (2 if checked.data else 1)) + checked.companions.nbytes)
    passes = Passes(checked.checkpoint, device, work.scratch, progress)
    recipe, writer = checked.recipe, checked.writer
    ids = passes.own_text(tokens) if ids is None else ids
    if checked.budget:
        if not (file := work.output / RECIPE_FILE).exists():
            write_text(file, passes.recipe_for(checked.budget, ids, bool(checked.data)).to_yaml())
        passes.forget_trial()
        recipe = load_recipe(file)
        writer = plan(checked.checkpoint, recipe, options)
    return (recipe, passes.calibrated(writer, ids), ids.numel()) if checked.data else (recipe, writer, 0)
