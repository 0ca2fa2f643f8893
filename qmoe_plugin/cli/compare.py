"""`qmoe compare`."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from qmoe_plugin.cli.convert import progress_bars

if TYPE_CHECKING:
    from qmoe_plugin.evaluate.quality import Comparison


def compare(
    base: Annotated[str, typer.Argument(help="The model to compare with: a folder or hub id.")],
    quantized: Annotated[list[str], typer.Argument(help="Quantized versions of it.")],
    text: Annotated[Path | None, typer.Option(help="A text file. By default, a built-in sample.")] = None,
    tokens: Annotated[int, typer.Option(help="The most tokens of that text to use.")] = 8192,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(help="Draw quality against size, and error by layer and expert, to this file."),
    ] = None,
    device: Annotated[str, typer.Option(help="Where to compute, such as cuda.")] = "cpu",
    card: Annotated[
        bool, typer.Option("--card", help="Write the figures into the cards that `qmoe convert` made.")
    ] = False,
) -> None:
    """Measure what quantizing cost: KL divergence, top-1 agreement, perplexity and router agreement."""
    from qmoe_plugin.convert.card import check_card, record_quality
    from qmoe_plugin.evaluate.running import needing

    with needing("transformers", "`qmoe compare`"):
        from qmoe_plugin.evaluate import quality
    if plot:
        with needing("matplotlib", "--plot"):
            from qmoe_plugin.evaluate import plots
        plots.check_plot_path(plot)
    carded = [Path(name).expanduser() for name in quantized if card]
    for folder in carded:
        check_card(folder)
    with progress_bars() as progress:
        comparison = quality.compare(
            base, quantized, text, tokens=tokens, by_expert=bool(plot), device=device, progress=progress
        )
    if as_json:
        print(json.dumps(dataclasses.asdict(comparison), indent=2))
    else:
        _print_table(comparison)
    for folder, model in zip(carded, comparison.models[1:], strict=False):
        record_quality(folder, comparison, model)
    if plot:
        plots.plot_comparison(comparison, plot)


def _print_table(comparison: "Comparison") -> None:
    figures = (
        Column(name, justify="right", no_wrap=True)
        for name in ("MB", "bits", "KL", "top-1", "perplexity", "router")
    )
    table = Table(
        Column("model", overflow="fold"), *figures, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )
    for model in comparison.models:
        table.add_row(
            Text(model.model),
            f"{model.nbytes / 1e6:,.1f}",
            f"{model.bits_per_weight:.2f}",
            f"{model.kl_divergence:.3g}",
            f"{model.top1_agreement:.1%}",
            f"{model.perplexity:,.2f}",
            "-" if model.router_agreement is None else f"{model.router_agreement:.1%}",
        )
    Console().print(table)
    print(f"{comparison.tokens:,} tokens of {comparison.text}; activations in float32.")
