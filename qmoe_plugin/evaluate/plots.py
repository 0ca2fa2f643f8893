"""A comparison as a picture: quality against size, error by layer, and error by layer and expert."""

import math
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from qmoe_kernels import QmoeError
from qmoe_plugin.evaluate.quality import Comparison, Quality

_MAPS_IN_A_ROW = 3
_MARKERS = "osD^vP<X>*"


def check_plot_path(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise QmoeError(f"{path} is not a picture's name; end it in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise QmoeError(f"the folder {path.parent} does not exist")


def plot_comparison(comparison: Comparison, path: Path) -> None:
    models = comparison.models[1:]
    names = [Path(model.model).name for model in models]
    labels = names if len(set(names)) == len(names) and all(names) else [model.model for model in models]
    mapped = [(label, model) for label, model in zip(labels, models, strict=True) if model.expert_errors]
    rows = math.ceil(len(mapped) / _MAPS_IN_A_ROW)
    # Names are the user's, and a `$` in one must not start a formula.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure((11, 4.2 + 2.7 * rows), layout="constrained")
        top, *rest = figure.subfigures(
            1 + bool(rows), height_ratios=[4.2, 2.7 * rows][: 1 + bool(rows)], squeeze=False
        )[:, 0]
        by_size, by_layer = top.subplots(1, 2)
        _draw_curves(by_size, by_layer, labels, models)
        if rest:
            _draw_maps(rest[0], mapped, rows)
        figure.savefig(path, dpi=110)


def _draw_curves(by_size: Axes, by_layer: Axes, labels: list[str], models: list[Quality]) -> None:
    points = []
    for number, model in enumerate(models):
        style: dict[str, Any] = {"color": f"C{number % 10}", "marker": _MARKERS[number % len(_MARKERS)]}
        points += by_size.plot(model.nbytes / 1e6, model.kl_divergence, linestyle="", markersize=8, **style)
        by_layer.plot(model.layer_errors, markersize=3, **style)
    by_size.legend(points, labels, fontsize=8)
    by_size.set(title="Quality against size", xlabel="MB", ylabel="KL divergence from the base (nats)")
    by_layer.set(title="Error of the hidden state, median token", xlabel="after layer")
    by_layer.yaxis.set_major_formatter(PercentFormatter(1))
    by_layer.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in (by_size, by_layer):
        axes.set_ylim(0, axes.dataLim.ymax * 1.1 or 1)
        axes.grid(alpha=0.3)


def _draw_maps(figure: SubFigure, mapped: list[tuple[str, Quality]], rows: int) -> None:
    tables = [np.array(model.expert_errors, dtype=float) for _, model in mapped]
    top = max(np.nanpercentile(table, 99) for table in tables) or 1
    grid = figure.subplots(rows, min(len(mapped), _MAPS_IN_A_ROW), squeeze=False).flatten()
    for axes, (label, _), table in zip(grid, mapped, tables, strict=False):
        image = axes.imshow(table, vmin=0, vmax=top, aspect="auto", interpolation="nearest")
        axes.set(title=label, xlabel="expert", ylabel="MoE layer")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
    for axes in grid[len(mapped) :]:
        axes.set_visible(False)
    figure.colorbar(image, ax=list(grid), format=PercentFormatter(1), label="error of the expert's output")
