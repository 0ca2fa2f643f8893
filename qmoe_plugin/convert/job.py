"""A whole conversion: check everything, choose schemes, calibrate, write."""

import hashlib
import importlib.metadata
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from rich.progress import Progress
from torch import Tensor

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.checkpoint.config import RECIPE_FILE
from qmoe_plugin.checkpoint.folder import read_headers
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.files import (
    SHARD_BYTES,
    write_config,
    write_text,
    write_weights,
)
from qmoe_plugin.convert.budget import tensor_bytes
from qmoe_plugin.convert.card import CARD, PLAIN_ROUNDING, card_text
from qmoe_plugin.convert.data import Data, copy_of, without_data
from qmoe_plugin.convert.plan import Options, plan
from qmoe_plugin.convert.request import CALIBRATION_TOKENS, Checked, Request, check
from qmoe_plugin.convert.summary import Converted, summarize
from qmoe_plugin.convert.workspace import Workspace, workspace
from qmoe_plugin.evaluate.running import matrix_count, needing, step
from qmoe_plugin.evaluate.text import CALIBRATION_SAMPLE, read_windows
from qmoe_plugin.loading.recipe import Recipe, load_recipe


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
    settings = size, bits, calibration, tokens, shard_bytes, revision
    return run(Request(source, out, recipe, options or Options(), *settings), progress)


def run(request: Request, progress: Progress | None = None) -> Converted:
    """As `convert`."""
    checked, options, out = check(request), request.options, request.destination
    tokens, shard_bytes = request.tokens, request.shard_bytes
    checkpoint, chosen, writer = checked.checkpoint, checked.recipe, checked.writer
    budget, companions, data, ids, seen = checked.budget, checked.companions, checked.data, None, 0
    assert checkpoint.folder is not None
    options, notes = budget.options if budget else options, list(checked.notes)
    if (budget or data) and not data.own:
        with needing("transformers", "tokenizing"), _giving_way(checked, notes):
            ids = read_windows(data.text or CALIBRATION_SAMPLE, checkpoint, tokens).ids
    job = {
        "source": checkpoint.identity,
        "recipe": chosen and chosen.digest,
        "set of options": [options.format, options.activations, options.search, shard_bytes],
        "budget": [request.size, request.bits],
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
            with _giving_way(checked, notes, work):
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


def _method(options: Options, calibration_tokens: int, data: Data) -> str:
    if calibration_tokens:
        return f"calibrated on {calibration_tokens:,} tokens{' from `--calibrate self`' * data.own}"
    return "without calibration" if options.search else PLAIN_ROUNDING


def _check_space(work: Workspace, needed: int) -> None:
    needed -= sum(path.stat().st_size for folder in (work.output, work.scratch) for path in folder.rglob("*"))
    if needed > (free := shutil.disk_usage(work.output).free):
        raise QmoeError(
            f"the disk of {work.output.parent} has {free / 1e6:,.0f} MB free, "
            f"and the conversion needs {math.ceil(needed / 1e6):,} MB"
        )


@contextmanager
def _giving_way(checked: Checked, notes: list[str], work: Workspace | None = None) -> Iterator[None]:
    """Around a step of calibration. If nobody asked for that, its failure becomes a note."""
    try:
        yield
    except QmoeError as error:
        if checked.data.asked or checked.budget:
            raise
        notes.append(without_data(str(error)))
        if work:
            shutil.rmtree(work.scratch)
            work.scratch.mkdir()


def _run_the_model(
    checked: Checked,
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
