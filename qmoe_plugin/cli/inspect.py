"""`qmoe inspect`."""

import json
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table

from qmoe_plugin.cli.showing import argument, needs, printable, rate, verdict
from qmoe_plugin.sizes import as_bytes, megabytes

if TYPE_CHECKING:
    from qmoe_plugin.evaluate.footprint import Forecast
    from qmoe_plugin.evaluate.offloaded import OffloadedSpeed
    from qmoe_plugin.evaluate.summary import Summary

_LISTED = 20


def inspect(
    model: Annotated[str, typer.Argument(help="A checkpoint's folder, or its id on the hub.")],
    recipe: Annotated[
        str | None, typer.Option(help="Show what `qmoe convert` would make with this scheme or recipe.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")] = None,
    expert_memory: Annotated[
        str | None, typer.Option(help="Show the speed with this budget for experts, such as 4GB.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Show a checkpoint's schemes and size, whether it fits, and what would stop it loading, from headers."""
    from qmoe_plugin.convert.forecast import forecasts
    from qmoe_plugin.convert.plan import Options, plan
    from qmoe_plugin.evaluate.summary import summarize
    from qmoe_plugin.loading.recipe import load_recipe

    # A bad recipe or size is no problem of the checkpoint's.
    chosen = None if recipe is None else load_recipe(recipe)
    budget = None if expert_memory is None else as_bytes(expert_memory, "--expert-memory")
    converted = None if chosen is None else lambda source: plan(source, chosen, Options()).contents
    summary = summarize(model, revision, partial(forecasts, recipe), budget, converted)
    if budget is not None and summary.offloaded is None and not summary.problems:
        summary.notes.append("that budget offloads nothing")
    if as_json:
        print(json.dumps(asdict(summary), indent=2))
    else:
        _show(summary, revision)
    if summary.problems:
        raise typer.Exit(1)


def _recipe_table(recipes: list["Forecast"]) -> Table:
    table = Table("recipe", "format", box=None, pad_edge=False)
    for heading in ("bits", "memory", "fits", "tokens cached", "tokens/s"):
        table.add_column(heading, justify="right")
    for each in recipes:
        table.add_row(
            printable(each.recipe),
            each.format,
            f"{each.bits_per_weight:.2f}",
            megabytes(each.bytes),
            "yes" if each.fit.fits else "no",
            "-" if each.fit.kv_tokens is None else f"{each.fit.kv_tokens:,}",
            rate(each.tokens_per_second) if each.tokens_per_second and each.fit.fits else "-",
        )
    return table


def _offloaded(speed: "OffloadedSpeed") -> str:
    usual, even = map(rate, (speed.tokens_per_second, speed.tokens_per_second_if_routed_evenly))
    return (
        f"With expert_memory at {megabytes(speed.budget)} of {megabytes(speed.expert_bytes)}, and "
        f"{speed.store} giving {megabytes(speed.fetch_rate)} a second, it would decode about {usual} tokens "
        f"a second with {speed.hit_rate:.0%} hits, or {even} if its routing is even"
    )


def _show(summary: "Summary", revision: str | None) -> None:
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
                megabytes(group.bytes),
                group.kernel,
            )
        console.print(table)
        size = f"{megabytes(summary.bytes)}: {summary.bits_per_weight:.2f} bits each"
        say(f"{summary.parameters:,} parameters in {size}")
    if summary.footprint and summary.fit:
        say(needs(summary.footprint))
        say(verdict(summary.footprint, summary.fit, summary.tokens_per_second))
    if summary.recipes:
        console.print("", _recipe_table(summary.recipes))
        recipe = argument(summary.recipes[0].recipe) if len(summary.recipes) == 1 else "RECIPE"
        pinned = f" --revision {argument(revision)}" if revision else ""
        say(f"To convert it: qmoe convert {argument(summary.model)} OUT --recipe {recipe}{pinned}")
    if summary.offloaded:
        say(_offloaded(summary.offloaded))
    for note in summary.notes:
        say(f"note: {note}")
    for problem in summary.problems[:_LISTED]:
        say(f"problem: {problem}", "red")
    if len(summary.problems) > _LISTED:
        say(f"and {len(summary.problems) - _LISTED:,} more problems; --json lists them all", "red")
    if not summary.problems:
        say("Nothing in the headers would stop the load.")
