"""Charts and heatmaps, drawn by Matplotlib."""

from __future__ import annotations

import io
import itertools
import math
import warnings
from pathlib import Path
from typing import Any

from edgejscc.errors import InputError, import_optional
from edgejscc.evaluation.results import Chart
from edgejscc.tasks.base import Heatmap

FORMATS = ("png", "svg", "pdf")
# The Okabe-Ito palette, which is distinguishable with color vision deficiency.
_COLORS = ("#0072b2", "#d55e00", "#000000", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "osD^vP"
_MAX_PANEL_COLUMNS = 3
_MAX_MARKED_POINTS = 25
_MAX_ANNOTATED_CLASSES = 20
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "edgejscc",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def get_chart_format(path: Path) -> str:
    """Return the format that the suffix of `path` selects. Raise `InputError` if unsupported."""
    import_optional("matplotlib", "plots")
    if (file_format := path.suffix[1:].lower()) not in FORMATS:
        raise InputError(f"Cannot plot to {path}: the suffix must be .png, .svg or .pdf.")
    return file_format


def render_chart(chart: Chart | Heatmap, file_format: str, dpi: int = 130) -> bytes:
    """Return the content of an image file in `file_format`, which is one of `FORMATS`."""
    file = io.BytesIO()
    with import_optional("matplotlib", "plots").rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = import_optional("matplotlib.figure", "plots").Figure(layout="constrained")
        if isinstance(chart, Chart):
            _draw_chart(figure, chart)
        else:
            _draw_heatmap(figure, chart)
        figure.savefig(file, format=file_format, dpi=dpi, bbox_inches="tight")
    return file.getvalue()


def _draw_chart(figure: Any, chart: Chart) -> None:
    curves = [curve for panel in chart.panels.values() for curve in panel]
    groups = dict.fromkeys(curve.group for curve in curves)
    appearances = zip(itertools.cycle(_COLORS), itertools.cycle(_MARKERS), strict=False)
    appearance_by_group = dict(zip(groups, appearances, strict=False))
    column_count = min(len(chart.panels), _MAX_PANEL_COLUMNS)
    row_count = math.ceil(len(chart.panels) / column_count)
    legend_row_count = math.ceil(len({curve.label for curve in curves}) / 2)
    figure.set_size_inches(3 + 3 * column_count, 3.6 * row_count + 0.2 * legend_row_count)
    lines, first_axes = {}, None
    for index, (title, panel) in enumerate(chart.panels.items()):
        axes = figure.add_subplot(row_count, column_count, index + 1, sharey=first_axes)
        first_axes = first_axes or axes
        for curve in panel:
            color, marker = appearance_by_group[curve.group]
            style: dict[str, Any] = {"c": color, "ls": curve.style, "lw": 1.4, "markersize": 3.5}
            indices = range(len(curve.x)) if curve.marker_indices is None else curve.marker_indices
            marker = marker if len(indices) <= _MAX_MARKED_POINTS else ""
            style["markevery"] = list(indices)
            (lines[curve.label],) = axes.plot(curve.x, curve.y, marker=marker, **style)
            if curve.error and any(curve.error):
                axes.errorbar(curve.x, curve.y, curve.error, fmt="none", ecolor=color, lw=1)
        axes.set(title=title, xlabel=chart.x_label)
        axes.set_ylabel("" if index % column_count else chart.y_label)
        axes.grid(alpha=0.3)
    # Matplotlib omits a label that starts with an underscore.
    labels = [f" {label}" for label in lines]
    figure.legend(lines.values(), labels, loc="outside lower center", ncols=2, frameon=False)


def _draw_heatmap(figure: Any, heatmap: Heatmap) -> None:
    class_count = len(heatmap.labels)
    inches = min(3 + 0.35 * class_count, 14)
    figure.set_size_inches(inches + 1, inches)
    axes = figure.add_subplot(xlabel=heatmap.x_label, ylabel=heatmap.y_label)
    figure.colorbar(axes.imshow(heatmap.values, cmap="Blues", vmin=0, vmax=1), shrink=0.7)
    ticks = range(0, class_count, math.ceil(class_count / 64))
    labels = [heatmap.labels[tick] for tick in ticks]
    axes.set_xticks(ticks, labels, rotation=45, ha="right")
    axes.set_yticks(ticks, labels)
    if class_count <= _MAX_ANNOTATED_CLASSES:
        for row, column in itertools.product(range(class_count), repeat=2):
            if (value := heatmap.values[row][column]) >= 0.005:
                color = "white" if value > 0.6 else "black"
                axes.text(column, row, f"{value:.2f}", ha="center", va="center", c=color, size=7)
