"""A whole conversion: check everything, choose schemes, calibrate, write."""

import hashlib
import importlib.metadata
import math
import shutil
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
from qmoe_plugin.convert.forecast import DryRun, description_bytes
from qmoe_plugin.convert.plan import Options, plan, planned_weights
from qmoe_plugin.convert.summary import Converted, summarize
from qmoe_plugin.convert.workspace import Workspace, check_destination, partial_of, workspace
from qmoe_plugin.evaluate.footprint import footprint_of
from qmoe_plugin.evaluate.running import checked_device, matrix_count, needing, step
from qmoe_plugin.evaluate.speed import decode_rate
from qmoe_plugin.evaluate.text import CALIBRATION_SAMPLE, check_tokens, read_windows
from qmoe_plugin.loading.recipe import Recipe, load_recipe
from qmoe_plugin.models.fit import check_fit, match_with_model

CALIBRATION_TOKENS = 16384

_SENSITIVITY_WINDOWS = 4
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
    calibration: Path | None = None,
    tokens: int = CALIBRATION_TOKENS,
    shard_bytes: int = SHARD_BYTES,
    revision: str | None = None,
    progress: Progress | None = None,
) -> Converted:
    """Write the model `source`, a folder or hub id, to the new folder `out`. See `qmoe convert --help`."""
    options, out = options or Options(), Path(out).expanduser().absolute()
    checked = _check(source, out, recipe, options, size, bits, calibration, tokens, shard_bytes, revision)
    checkpoint, chosen, writer = checked.checkpoint, checked.recipe, checked.writer
    budget, companions, ids = checked.budget, checked.companions, None
    assert checkpoint.folder is not None
    options = budget.options if budget else options
    if budget or calibration:
        with needing("transformers", "tokenizing"):
            ids = read_windows(calibration or CALIBRATION_SAMPLE, checkpoint, tokens).ids
    job = {
        "source": checkpoint.identity,
        "recipe": chosen and chosen.digest,
        "set of options": [options.format, options.activations, options.search, shard_bytes],
        "budget": [size, bits],
        "text": [
            bool(calibration),
            None if ids is None else hashlib.sha256(ids.numpy().tobytes()).hexdigest(),
        ],
        "version of qmoe": importlib.metadata.version("qmoe"),
    }
    with workspace(out, job) as work:
        _check_space(work, checked.tensor_bytes * (2 if calibration else 1) + companions.nbytes)
        if budget and ids is not None:
            if not (work.output / RECIPE_FILE).exists():
                found = _choose_recipe(checkpoint, budget, ids, bool(calibration), progress)
                write_text(work.output / RECIPE_FILE, found.to_yaml())
            chosen = load_recipe(work.output / RECIPE_FILE)
            writer = plan(checkpoint, chosen, options)
        if calibration and ids is not None:
            writer = _calibrated(checkpoint, writer, ids, options, work, progress)
        with step(progress, f"Writing {writer.name}", tensor_bytes(writer)) as advance:
            indexed = any(name.endswith(".safetensors") for name in companions.files)
            write_weights(work.output, writer, shard_bytes, advance, indexed)
        written = sum(tensor.nbytes for tensor in read_headers(work.output).tensors.values())
        seen = ids.numel() if calibration and ids is not None else 0
        method = _method(options, seen) if chosen else None
        card = card_text(writer, written, checkpoint.folder, checked.hub_id, method)
        companions.copy_to(work.output)
        write_text(work.output / CARD, card)
        if chosen:
            write_text(work.output / RECIPE_FILE, chosen.to_yaml())
        if open_checkpoint(checkpoint.folder).identity != job["source"]:
            raise QmoeError(f"{checkpoint.folder} changed while it was being converted")
        write_config(work.output, writer)
    nbytes = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    notes = ["resumed an unfinished conversion"] * work.resumed + checked.notes
    return summarize(chosen, writer, written, nbytes, notes)


def dry_run(
    source: str | Path,
    out: str | Path,
    recipe: Recipe | str | Path | None = None,
    options: Options | None = None,
    *,
    size: int | None = None,
    bits: float | None = None,
    calibration: Path | None = None,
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
    calibration: Path | None,
    tokens: int,
    shard_bytes: int,
    revision: str | None,
    fetch: bool = True,
) -> _Checked:
    chosen = None if recipe is None else load_recipe(recipe)
    _check_arguments(options, size, bits, calibration)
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
        _check_calibration(writer, calibration)
    return _Checked(checkpoint, hub_id, chosen, companions, budget, writer, notes + companions.notes)


def _method(options: Options, calibration_tokens: int) -> str:
    if calibration_tokens:
        return f"calibrated on {calibration_tokens:,} tokens"
    return "without calibration" if options.search else PLAIN_ROUNDING


def _check_arguments(
    options: Options, size: int | None, bits: float | None, calibration: Path | None
) -> None:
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
    if calibration and not options.search:
        raise QmoeError("--calibrate searches each block's scale, so it cannot go with --no-search")
    if calibration and (not calibration.expanduser().exists() or calibration.expanduser().is_dir()):
        raise QmoeError(f"there is no text file {calibration}; give a path, or `builtin`")


def _check_calibration(writer: Writer, calibration: Path | None) -> None:
    weights = planned_weights(writer)
    static = next((weight for weight in weights if weight.needs_input_scale), None)
    if static and not calibration:
        raise QmoeError(f"{static.input_scheme} activations have a stored scale, so they need --calibrate")
    if calibration and not static and not any(weight.is_rounded for weight in weights):
        raise QmoeError("--calibrate has nothing to do: every weight keeps the source's codes")


def _check_space(work: Workspace, needed: int) -> None:
    needed -= sum(path.stat().st_size for folder in (work.output, work.scratch) for path in folder.rglob("*"))
    if needed > (free := shutil.disk_usage(work.output).free):
        raise QmoeError(
            f"the disk of {work.output.parent} has {free / 1e6:,.0f} MB free, "
            f"and the conversion needs {math.ceil(needed / 1e6):,} MB"
        )


def _choose_recipe(
    checkpoint: Checkpoint, budget: Budget, ids: Tensor, calibrated: bool, progress: Progress | None
) -> Recipe:
    with needing("transformers", "a budget"):
        from qmoe_plugin.convert.sensitivity import PASSES, measure_sensitivity, relative_errors

    spread = ids[torch.linspace(0, len(ids) - 1, min(len(ids), _SENSITIVITY_WINDOWS)).long()]
    with step(progress, "Measuring sensitivity", PASSES * matrix_count(checkpoint)) as advance:
        device = torch.device(budget.options.device)
        sensitivity = measure_sensitivity(checkpoint, spread, calibrated, device, advance)
    errors = {}
    with step(progress, "Trying schemes", len(budget.groups)) as advance:
        for group in budget.groups:
            for name in group.modules:
                measured = relative_errors(budget.modules[name], list(group.sizes), budget.dtype)
                errors[name] = dict(zip(group.sizes, measured, strict=True))
            advance(1)
    return budget.choose(sensitivity, errors)


def _calibrated(
    checkpoint: Checkpoint,
    writer: Writer,
    ids: Tensor,
    options: Options,
    work: Workspace,
    progress: Progress | None,
) -> Writer:
    with needing("transformers", "--calibrate"):
        from qmoe_plugin.convert.calibrate import calibrate, with_files

    writer, finished = with_files(writer, work.scratch), work.scratch / "finished"
    if not finished.exists():
        with step(progress, "Calibrating", matrix_count(checkpoint)) as advance:
            calibrate(checkpoint, writer, ids, torch.device(options.device), advance)
        write_text(finished, "")
    return writer
