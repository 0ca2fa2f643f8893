"""`qmoe bench`."""

import importlib.util
from pathlib import Path
from typing import Annotated

from typer import Option

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def bench(
    shape: Annotated[
        list[str] | None,
        Option(
            help="A model's layer, or experts,top_k,hidden,intermediate. Repeatable.", show_default="granite"
        ),
    ] = None,
    scheme: Annotated[list[str] | None, Option(help="Repeatable.", show_default="int4-g64")] = None,
    tokens: Annotated[
        list[int] | None, Option(min=1, help="Batch size. Repeatable.", show_default="a range from 1")
    ] = None,
    routing: Annotated[
        list[str] | None, Option(help="even or skewed. Repeatable.", show_default="both")
    ] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="a GPU if any")] = None,
    threads: Annotated[
        int | None, Option(min=1, max=1024, help="For every contender.", show_default="torch's")
    ] = None,
    ggml: Annotated[
        Path | None,
        Option(
            help="A build of llama.cpp with shared libraries.",
            show_default="llama-cpp-python's, if installed",
        ),
    ] = None,
    peer: Annotated[
        list[str] | None,
        Option(help="A GPU peer, such as humming. Repeatable.", show_default="on a GPU, all installed"),
    ] = None,
    torch_loop: Annotated[bool, Option(help="Race a bfloat16 loop over experts too.")] = True,
    seconds: Annotated[float, Option(min=0, max=3600, help="Time to spend on each row.")] = 1.0,
    eager: Annotated[bool, Option("--eager", help="Time the Python around the kernels too.")] = False,
    json: Annotated[Path | None, Option(dir_okay=False, help="Write every contender's figures here.")] = None,
    plot: Annotated[Path | None, Option(dir_okay=False, help="Draw the results: .png, .svg or .pdf.")] = None,
) -> None:
    """Time whole MoE layers against peers and against the machine's limits."""
    import torch
    from rich.console import Console

    from qmoe_kernels import QmoeError, get_scheme
    from qmoe_plugin.bench import report
    from qmoe_plugin.bench.harness import Benchmark, measure
    from qmoe_plugin.bench.layer import Routing
    from qmoe_plugin.bench.machine import open_machine
    from qmoe_plugin.bench.peers import find_peers
    from qmoe_plugin.bench.results import Result
    from qmoe_plugin.bench.shapes import get_shape

    shapes = [get_shape(name) for name in shape or ["granite"]]
    schemes = [get_scheme(name) for name in scheme or ["int4-g64"]]
    if unknown := set(routing or []) - set(Routing):
        raise QmoeError(f"unknown routing {unknown.pop()!r}; use {' or '.join(Routing)}")
    routings = [Routing(name) for name in routing or Routing]
    for path in filter(None, (json, plot)):
        if not path.parent.is_dir():
            raise QmoeError(f"cannot write {path}: the folder {path.parent} does not exist")
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise QmoeError(f"cannot draw {plot}: the name must end in {', '.join(_PLOT_SUFFIXES)}")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise QmoeError("--plot needs matplotlib; install qmoe[plot]")
    if threads:
        torch.set_num_threads(threads)
    machine = open_machine(device)
    peers = find_peers(machine.device, ggml, torch_loop, peer or [])
    benchmark = Benchmark(machine, peers, tokens or machine.default_tokens, routings, seconds, eager)

    console = Console(markup=False, highlight=False)
    results: list[Result] = []
    console.print(machine.name)
    for layer in shapes:
        for each in schemes:
            first = len(results)
            for result in measure(benchmark, layer, each):
                results.append(result)
                if json:
                    report.write_json(json, machine.name, results)
            console.print(report.table(results[first:]))
    if plot:
        report.plot(plot, machine.name, results)
