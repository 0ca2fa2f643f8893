"""Results as a table, as JSON and as a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from qmoe_plugin.bench.results import LARGEST_ERROR, Result


def table(results: Sequence[Result]) -> Table:
    """The results of one shape and scheme. The limit is whichever of memory and arithmetic is nearer."""
    first = results[0]
    out = Table(title=Text(f"{first.shape}, {first.scheme}"), box=box.SIMPLE_HEAD, pad_edge=False, padding=0)
    headings = "tokens", "routing", "ms", "error", "share of limit", "fastest peer", "its ms", "speedup"
    for heading in headings:
        out.add_column(heading, justify="right")
    for result in results:
        if result.bandwidth_share > result.peak_share:
            limit = f"{result.bandwidth_share:.0%} of {result.bandwidth / 1e9:.0f} GB/s"
        else:
            limit = f"{result.peak_share:.0%} of {result.peak / 1e9:.0f} GOP/s"
        ours, peer = result.ours, result.fastest_peer
        out.add_row(
            *(str(result.tokens), result.routing, f"{ours.seconds * 1e3:.3f}", f"{ours.error:.2%}", limit),
            *((Text(peer.name), f"{peer.seconds * 1e3:.3f}", f"{result.speedup:.2f}x") if peer else ()),
        )
    wrong = {peer.name for result in results for peer in result.peers if not peer.error <= LARGEST_ERROR}
    if wrong:
        out.caption = Text(f"Left out where their output was wrong: {', '.join(sorted(wrong))}")
    return out


def write_json(path: Path, machine: str, results: Sequence[Result]) -> None:
    """One result to a line, in seconds, bytes and operations."""
    lines = ",\n".join(json.dumps(asdict(result)) for result in results)
    path.write_text(f'{{"machine": {json.dumps(machine)}, "results": [\n{lines}\n]}}\n')


def plot(path: Path, machine: str, results: Sequence[Result]) -> None:
    """A panel for each shape and routing, with a bar for each scheme and batch size."""
    from matplotlib.figure import Figure

    raced = any(result.speedup for result in results)
    shapes, routings, schemes, tokens = (
        list(dict.fromkeys(getattr(result, field) for result in results))
        for field in ("shape", "routing", "scheme", "tokens")
    )
    width = 0.8 / len(schemes)
    size = 2 + len(shapes) * max(3, len(tokens) * len(schemes) / 6), 0.6 + 3 * len(routings)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(routings), len(shapes), sharey=True, squeeze=False)
    bars = {}
    for result in results:
        panel = panels[routings.index(result.routing), shapes.index(result.shape)]
        series = schemes.index(result.scheme)
        height = (result.speedup or 0) if raced else max(result.bandwidth_share, result.peak_share)
        place = tokens.index(result.tokens) + (series + 0.5) * width - 0.4
        bars[result.scheme] = panel.bar(place, height, width, color=f"C{series}")
        panel.set(title=f"{result.shape}, {result.routing} routing", xlabel="tokens")
    for panel in panels.flat:
        panel.set_xticks(range(len(tokens)), map(str, tokens))
        panel.axhline(1, color="black", linewidth=0.8)
    figure.supylabel("speedup over the fastest peer" if raced else "share of the limit")
    figure.suptitle(machine)
    figure.legend(bars.values(), bars.keys(), loc="outside right center")
    figure.savefig(path)
