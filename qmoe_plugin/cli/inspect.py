"""`qmoe inspect`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

if TYPE_CHECKING:
    from qmoe_plugin.evaluate.summary import Summary

_LISTED = 20


def inspect(
    model: Annotated[str, typer.Argument(help="A checkpoint's folder, or its id on the hub.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Show a checkpoint's format, schemes and size, and what would stop it loading. Reads only headers."""
    from qmoe_plugin.evaluate.summary import summarize

    summary = summarize(model, revision)
    if as_json:
        print(json.dumps(asdict(summary), indent=2))
    else:
        _show(summary)
    if summary.problems:
        raise typer.Exit(1)


def printable(text: str) -> str:
    """Names come from the checkpoint, so they must not steer the terminal."""
    return text if text.isprintable() else ascii(text)


def _show(summary: "Summary") -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000

    def say(text: str, style: str | None = None) -> None:
        console.print(printable(text), style=style, soft_wrap=True)

    if summary.dialect:
        say(f"{summary.model}: {summary.model_type}, {summary.dialect} format", "bold")
        table, kernel = Table(box=None, pad_edge=False), f"kernel ({summary.device})"
        for heading in ("modules", "count", "scheme", "activations", "bits", "memory", kernel):
            justify = "right" if heading in ("count", "bits", "memory") else "left"
            table.add_column(heading, justify=justify, overflow="fold")  # type: ignore[arg-type]
        for group in summary.groups:
            table.add_row(
                printable(group.modules),
                f"{group.count:,}",
                group.scheme,
                group.activations or "-",
                f"{group.bits_per_weight:.2f}",
                decimal(group.bytes),
                group.kernel,
            )
        console.print(table)
        size = f"{decimal(summary.bytes)}: {summary.bits_per_weight:.2f} bits each"
        say(f"{summary.parameters:,} parameters in {size}")
    for note in summary.notes:
        say(f"note: {note}")
    for problem in summary.problems[:_LISTED]:
        say(f"problem: {problem}", "red")
    if len(summary.problems) > _LISTED:
        say(f"and {len(summary.problems) - _LISTED:,} more problems; --json lists them all", "red")
    if not summary.problems:
        say("Nothing in the headers would stop the load.")
