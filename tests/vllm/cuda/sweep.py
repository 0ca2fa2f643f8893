"""Every MoE architecture in vLLM's registry on the pretended GPU, with stock vLLM as the control.

`python -m tests.vllm.cuda.sweep [REGEX [VARIANT ...]]` prints the tables of docs/models.md.
"""

import re
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from tests.vllm.cuda.checkpoints import write_checkpoint
from tests.vllm.cuda.configs import notes_on, write_config
from tests.vllm.cuda.process import Failure, forked, prepare
from tests.vllm.cuda.published import PUBLISHED, write_published
from tests.vllm.cuda.registry import moe_architectures
from tests.vllm.cuda.weights import differing, sketches
from tests.vllm.cuda.worker import STOCK, start

VARIANTS = {
    "sm80": {"sm": 80},
    "sm100": {"sm": 100},
    "compiled": {"compiled": True},
    "lora": {"enable_lora": True},
}
"""Beside the first run, which is eager and on sm90."""
PASSES, STOCK_FAILS, DENSE, NEVER_COMPILED = "yes", "stock fails", "dense", "vLLM does not"


@dataclass
class Outcome:
    """`source` is that of the weights' names. A result is `PASSES`, `STOCK_FAILS` or an error."""

    source: str
    result: str
    variants: dict[str, str] = field(default_factory=dict)


def flags_of(architecture):
    from vllm.model_executor.models import registry

    text_only = {"language_model_only": True} if architecture in registry._MULTIMODAL_MODELS else {}
    return text_only | notes_on(architecture).get("flags", {})


def write_model(folder, architecture):
    """Returns where the weights' names came from: "dummy" if none were found, None for a dense model."""
    forked(write_config, folder, architecture)
    try:
        return forked(write_checkpoint, folder, **flags_of(architecture))
    except Failure as error:
        if "no name was found" not in str(error):
            raise
        return "dummy"


def compare(folder, control, **flags):
    """Start qmoe on `folder` and stock vLLM on `control`, whose weights must then be the same."""
    look = None if flags.get("load_format") == "dummy" else sketches
    try:
        expected = forked(start, control, look, **flags | STOCK)
    except Failure:
        return STOCK_FAILS
    try:
        found = forked(start, folder, look, **flags)
    except Failure as error:
        return str(error)
    wrong = look and differing(found, expected)
    return f"other weights than stock's in {', '.join(wrong)}" if wrong else PASSES


def _graphs_traced(runner):
    from vllm.compilation.counter import compilation_counter

    return compilation_counter.num_graphs_seen


def _variant(folder, **flags):
    """The control is needed only to explain a failure."""
    try:
        graphs = forked(start, folder, _graphs_traced, **flags)
    except Failure:
        return compare(folder, folder, **flags)
    return NEVER_COMPILED if flags.get("compiled") and not graphs else PASSES


def try_architecture(architecture, variants=()):
    with tempfile.TemporaryDirectory() as folder:
        try:
            source = write_model(folder, architecture)
        except Failure:
            return Outcome("", STOCK_FAILS)
        if source is None:
            return Outcome("", DENSE)
        flags = flags_of(architecture) | ({"load_format": "dummy"} if source == "dummy" else {})
        outcome = Outcome(source, compare(folder, folder, **flags))
        if outcome.result == PASSES:
            outcome.variants = {name: _variant(folder, **flags | VARIANTS[name]) for name in variants}
        return outcome


def try_published(family):
    """The control gets the floats that the codes stand for."""
    architecture = PUBLISHED[family][0]
    with tempfile.TemporaryDirectory() as scratch:
        source, folder, twin = (Path(scratch, name) for name in ("float", "quantized", "twin"))
        write_model(source, architecture)
        forked(write_published, family, source, folder, twin)
        return compare(folder, twin, **flags_of(architecture))


def _row(*cells):
    print("|", " | ".join(re.sub(r"\s+", " ", cell)[:200] for cell in cells), "|", flush=True)


def main(pattern="", *variants):
    prepare()
    _row("Family", "Format", "Starts")
    print("|---" * 3 + "|")
    for family, (architecture, form) in PUBLISHED.items():
        if re.search(pattern, architecture):
            _row(family, form.label, try_published(family))
    print()
    _row("Architecture", "Weights", "sm90", *variants)
    print("|---" * (3 + len(variants)) + "|")
    by_result = defaultdict(list)
    for architecture in filter(re.compile(pattern).search, forked(moe_architectures)):
        outcome = try_architecture(architecture, variants)
        by_result[outcome.result].append(architecture)
        if outcome.result not in (STOCK_FAILS, DENSE):
            _row(
                architecture,
                outcome.source,
                outcome.result,
                *(outcome.variants.get(name, "") for name in variants),
            )
    dense, untried = by_result.pop(DENSE, []), by_result.pop(STOCK_FAILS, [])
    tried = sum(map(len, by_result.values()))
    print(f"\nqmoe passes {len(by_result[PASSES])} of the {tried} that stock vLLM passes.")
    print(f"\nStock vLLM fails {len(untried)}: {', '.join(untried)}.\n\nDense: {', '.join(dense)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
