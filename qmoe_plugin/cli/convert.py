"""`qmoe convert`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from qmoe_plugin.cli.showing import argument, needs, printable, verdict
from qmoe_plugin.sizes import megabytes

if TYPE_CHECKING:
    from qmoe_plugin.convert.summary import Converted


def progress_bars() -> Progress:
    """On standard error, so that results can be piped."""
    return Progress(*Progress.get_default_columns(), TimeElapsedColumn(), console=Console(stderr=True))


def convert(
    source: Annotated[str, typer.Argument(help="A folder or hub id, float or already quantized.")],
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    recipe: Annotated[
        str | None,
        typer.Option(help="A scheme, a shipped recipe or a YAML file. Without one, schemes are kept."),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(help="compressed-tensors, fp8 or mlx. By default, the most widely read that fits."),
    ] = None,
    size: Annotated[str | None, typer.Option(help="Choose schemes to fit this size, such as 700MB.")] = None,
    bits: Annotated[
        float | None, typer.Option(help="Choose schemes to fit this mean, scales included.")
    ] = None,
    calibrate: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="What to round the weights for: a text file, `self` for text that the model writes, "
            "`builtin` or `none`. By default `builtin`, where that is quick and possible.",
        ),
    ] = None,
    tokens: Annotated[int, typer.Option(help="The most tokens of that text to use.")] = 40960,
    search: Annotated[
        bool, typer.Option(help="Search each block's scale, or take it from the extremes.")
    ] = True,
    activations: Annotated[
        bool | None,
        typer.Option(help="Declare FP8 or FP4 activations for such weights. By default, for FP8 alone."),
    ] = None,
    device: Annotated[str, typer.Option(help="Where to compute, such as cuda.")] = "cpu",
    shard_size: Annotated[
        str, typer.Option(help="The size of a file, and so of what is held in memory.")
    ] = "1GB",
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would be written, and whether it would fit.")
    ] = False,
) -> None:
    """Quantize a model, or change its format. If it is interrupted, the same command resumes."""
    from qmoe_plugin.convert import forecast, job
    from qmoe_plugin.convert.plan import Options
    from qmoe_plugin.convert.request import Request
    from qmoe_plugin.sizes import parse_size

    request = Request(
        source,
        out,
        recipe,
        Options(format, activations, search, device),
        size=None if size is None else parse_size(size),
        bits=bits,
        calibration=calibrate,
        tokens=tokens,
        shard_bytes=parse_size(shard_size),
        revision=revision,
    )
    if dry_run:
        planned = forecast.dry_run(request)
        _report("Would write", out, planned.output)
        print(
            needs(planned.footprint),
            verdict(planned.footprint, planned.fit, planned.tokens_per_second),
            sep="\n",
        )
        return
    with progress_bars() as progress:
        done = job.run(request, progress)
    _report("Wrote", out, done)
    if request.has_budget:
        print(f"The chosen recipe is {printable(str(out / job.RECIPE_FILE))}")
    if revision is None:  # `qmoe compare` reads a hub id's main branch.
        print(f"To measure what it cost: qmoe compare {argument(source)} {argument(out)} --card")
    print(f"To serve it: vllm serve {argument(out)} --quantization qmoe")


def _report(verb: str, out: Path, done: "Converted") -> None:
    size = f"{megabytes(done.tensor_bytes)} of weights, {done.bits_per_weight:.2f} bits each"
    print(f"{verb} {printable(str(out))}: {done.format}, {size}; {megabytes(done.nbytes)} in all")
    for scheme, count in done.weights.items():
        print(f"  {scheme:<15}{count / sum(done.weights.values()):>7.1%} of the weights")
    for note in done.notes:
        print(printable(f"Note: {note}"))
    if done.warning:
        print(done.warning)
