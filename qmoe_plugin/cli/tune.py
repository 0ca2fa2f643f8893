"""`qmoe tune`."""

import importlib.util
import json as json_format
import os
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from qmoe_plugin.cli.doctor import open_device

if TYPE_CHECKING:
    import torch

    from qmoe_kernels.triton.tuning.cache import Record


def tune(
    model: Annotated[
        list[str] | None,
        Argument(help="A model, then after `--` any of vLLM's engine flags.", show_default=False),
    ] = None,
    seconds: Annotated[float, Option(min=1, max=86400, help="The most time for each search.")] = 1200,
    pytorch: Annotated[bool, Option("--pytorch", help="Tune for from_pretrained, not for vLLM.")] = False,
    shape: Annotated[
        list[str] | None, Option(help="In place of a model, a layer as for `qmoe bench`. Repeatable.")
    ] = None,
    scheme: Annotated[
        list[str] | None, Option(help="With --shape. Repeatable.", show_default="int4-g64")
    ] = None,
    tokens: Annotated[int | None, Option(min=1, help="With --shape, the largest batch to time.")] = None,
    device: Annotated[str | None, Option(help="With --shape or --pytorch.", show_default="cuda")] = None,
    json: Annotated[Path | None, Option(dir_okay=False, help="Write every candidate's time here.")] = None,
) -> None:
    """Find the fastest kernels for a model on this GPU, keep them for later starts, and print the gain."""
    from qmoe_kernels import QmoeError
    from qmoe_kernels.backends import default_backend, load_backend
    from qmoe_kernels.protocol.options import is_batch_invariant
    from qmoe_kernels.triton.tuning import cache

    if bool(model) == bool(shape):
        raise QmoeError("give either a model or --shape")
    if json and not json.parent.is_dir():
        raise QmoeError(f"cannot write {json}: the folder {json.parent} does not exist")
    where = open_device(device)
    if not load_backend(default_backend(where)).compiles:
        cause = f"not those of {device}" if device else "and there is no GPU"
        raise QmoeError(f"only the GPU kernels are tuned, {cause}")
    if is_batch_invariant():
        raise QmoeError("batch-invariant mode never uses tuned kernels; unset VLLM_BATCH_INVARIANT")

    # vLLM's workers are processes of their own, so the time goes out by a variable and the results come
    # back by the cache. File times lag the clock a little.
    os.environ["QMOE_TUNE_SECONDS"], begun = str(seconds), time.time() - 1
    if model:
        _load(*model, device=where, pytorch=pytorch)
    else:
        _tune_layers(shape or [], scheme or ["int4-g64"], where, seconds, tokens)
    if not (records := cache.used_since(begun)):
        raise QmoeError(f"nothing was timed, or {cache.folder()} cannot be written; try more --seconds")
    if json:
        json.write_text(json_format.dumps([record._asdict() for record in records], indent=1))
    for record in records:
        print(*_report(record), "", sep="\n")
    print(f"Later starts find these in {cache.folder()}")


def _load(name: str, *flags: str, device: "torch.device", pytorch: bool) -> None:
    """Loading tunes. vLLM fuses and splits layers, so its shapes are not those of transformers."""
    from qmoe_kernels import QmoeError

    if pytorch or not importlib.util.find_spec("vllm"):
        from qmoe_plugin.transformers import from_pretrained

        if flags:
            raise QmoeError(f"{flags[0]} would go to vLLM, which is not used here")
        from_pretrained(name, device=device)
        return
    from vllm import LLM, EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="qmoe tune MODEL --"))
    parsed = parser.parse_args([f"--model={name}", "--quantization=qmoe", "--enforce-eager", *flags])
    LLM.from_engine_args(EngineArgs.from_cli_args(parsed))


def _tune_layers(
    shapes: list[str], schemes: list[str], device: "torch.device", seconds: float, tokens: int | None
) -> None:
    from qmoe_kernels import get_scheme
    from qmoe_kernels.selfcheck import check
    from qmoe_plugin.bench.contenders import quantized_experts
    from qmoe_plugin.bench.layer import DTYPE, Layer
    from qmoe_plugin.bench.shapes import get_shape

    for shape, scheme in [(get_shape(shape), get_scheme(scheme)) for shape in shapes for scheme in schemes]:
        (trial,) = quantized_experts(Layer.random(shape, device), scheme).trials(DTYPE, shape.top_k)
        trial.most_tokens = min(trial.most_tokens, tokens or trial.most_tokens)
        check([trial], seconds)


def _report(record: "Record") -> Iterator[str]:
    yield record.title
    yield f"{'tokens':>8}{'rule, us':>12}{'tuned, us':>12}{'gain':>8}  kernel"
    gains = []
    for end, times in record.times.items():
        rule, best = next(iter(times.values())), min(times.values())
        gains.append(rule / best)
        yield f"{end:>8}{rule * 1e6:12.1f}{best * 1e6:12.1f}{gains[-1]:7.2f}x  {record.winner(int(end))}"
    unfinished = "; more --seconds would try more candidates" if record.cut_at else ""
    yield f"{geometric_mean(gains or [1]):.2f} times the rule's speed{unfinished}"
