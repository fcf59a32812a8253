"""The result of an evaluation, and its output files."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import edgejscc
from edgejscc.errors import InputError, import_optional
from edgejscc.evaluation import charts, report, summary
from edgejscc.evaluation.results import Chart, Gallery
from edgejscc.files import write_atomically
from edgejscc.output_guard import OutputGuard
from edgejscc.tables import Column, Table, write_json
from edgejscc.tasks.base import Heatmap

FORMAT_VERSION = 1
PLOT_AXES = ("snr", "cbr")


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns.

    Attributes:
        description: The settings as (name, text) pairs, for display.
        settings: The settings as JSON values.
        metric_columns: The task's scores, with the headline first.
        table: One row for each system and operating point, with every column.
        systems: Each bundle's execution configuration and mean times.
        costs: Each model's parameters and MACs.
        extras: The task's further results, such as confusion matrices.
        galleries: Decoded examples, if an HTML report was requested.
        comparison: The headline at each SNR and the costs, for each system and CBR.
        per_image: One row for each image, system and point, if `Outputs.per_image` is set.
        step_rows: The digital links on both sides of each threshold, which only charts use.
    """

    description: Sequence[tuple[str, str]]
    settings: dict[str, Any]
    metric_columns: Sequence[Column]
    table: Table
    systems: Table
    costs: Sequence[Table]
    extras: Sequence[Table | Heatmap]
    galleries: Sequence[Gallery]
    comparison: Table
    per_image: Table
    step_rows: Sequence[summary.Row]

    @property
    def rows(self) -> Sequence[summary.Row]:
        return self.table.rows

    def make_brief_table(self) -> Table:
        """Return `table` without its empty columns, and with only the headline's intervals."""
        hidden = {column.key + summary.INTERVAL_SUFFIX for column in self.metric_columns[1:]}
        if len({row["system"] for row in self.rows}) == 1:
            hidden.add("system")
        ordered = dict.fromkeys(
            [self.table.columns[0], *summary.ENGINE_COLUMNS, *self.table.columns]
        )
        columns = (column for column in ordered if column.key not in hidden)
        return replace(self.table, columns=summary.select_nonempty_columns(columns, self.rows))

    def make_chart(self, metric: Column, axis: str = "snr") -> Chart:
        """Return the chart of `metric` against `axis`, which is one of `PLOT_AXES`."""
        if axis == "cbr":
            return summary.make_cbr_chart(self.rows, metric)
        return summary.make_chart([*self.rows, *self.step_rows], metric)

    def make_charts(self) -> list[Chart]:
        """Return a chart against SNR for each metric that has values."""
        columns = summary.select_nonempty_columns(self.metric_columns, self.rows)
        return [self.make_chart(column) for column in columns]

    def to_json(self) -> dict[str, Any]:
        """Return the record that docs/evaluation.md describes."""
        return {
            "format_version": FORMAT_VERSION,
            "edgejscc": edgejscc.__version__,
            **self.table.to_json(),
            "settings": self.settings,
            "systems": list(self.systems.rows),
            "costs": [table.to_json() for table in self.costs],
            "comparison": self.comparison.to_json(),
            "extras": [_extra_to_json(extra) for extra in self.extras],
        }

    def to_html(self) -> str:
        """Return a self-contained report. This requires Matplotlib."""
        curves, results = self.make_charts(), replace(self.make_brief_table(), title="Results")
        sections: list[report.Section] = [*curves[:1]]
        if curves and len({row["cbr"] for row in self.rows}) > 1:
            cbr_chart = self.make_chart(self.metric_columns[0], "cbr")
            sections += [cbr_chart] if cbr_chart.panels else []
        sections += [self.comparison, results, *self.extras]
        sections += [*self.galleries, *curves[1:], self.systems, *self.costs]
        return report.render_page(self.table.title, self.description, sections)


def _extra_to_json(extra: Table | Heatmap) -> dict[str, Any]:
    if isinstance(extra, Table):
        return extra.to_json()
    return extra._asdict() | {"values": [list(map(float, row)) for row in extra.values]}


class Outputs(NamedTuple):
    """The files to write.

    `plot` shows `plot_metric`, by default the headline, against `plot_axis`. `comparison` is a
    .csv or .tex file, `per_image` a CSV file, and `image_directory` a new or empty directory.
    """

    json: Path | None = None
    csv: Path | None = None
    latex: Path | None = None
    plot: Path | None = None
    html: Path | None = None
    plot_metric: str | None = None
    plot_axis: str = "snr"
    comparison: Path | None = None
    per_image: Path | None = None
    image_directory: Path | None = None

    @property
    def files(self) -> list[Path]:
        paths = self.json, self.csv, self.latex, self.plot, self.html, self.comparison
        return [path for path in (*paths, self.per_image) if path]

    def validate(self, inputs: Iterable[Path | None], metric_columns: Sequence[Column]) -> None:
        """Raise `InputError` if `write` would fail, or would replace one of `inputs`."""
        if self.plot:
            charts.get_chart_format(self.plot)
        if self.html:
            import_optional("matplotlib", "plots")
        keys = [column.key for column in metric_columns]
        if self.plot_metric not in (None, *keys):
            raise InputError(
                f"Invalid `plot_metric` '{self.plot_metric}'. Use one of: {', '.join(keys)}."
            )
        if self.plot_axis not in PLOT_AXES:
            raise InputError(f"Invalid `plot_axis` '{self.plot_axis}'. Use snr or cbr.")
        if self.comparison and self.comparison.suffix.lower() not in (".csv", ".tex"):
            raise InputError(f"`comparison` must end in .csv or .tex, not {self.comparison}.")
        OutputGuard(inputs, self.files)
        if directory := self.image_directory:
            if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
                raise InputError(
                    f"Cannot save images to {directory}: it is not an empty directory."
                )
            if directory.resolve() in map(Path.resolve, self.files):
                raise InputError(f"{directory} is named for another output too. Rename one.")

    def write(self, evaluation: Evaluation) -> None:
        """Write each requested file atomically."""
        if self.json:
            write_json(self.json, evaluation.to_json())
        if self.csv:
            write_atomically(self.csv, evaluation.table.to_csv())
        if self.latex:
            write_atomically(self.latex, evaluation.make_brief_table().to_latex())
        if self.comparison:
            table, is_csv = evaluation.comparison, self.comparison.suffix.lower() == ".csv"
            write_atomically(self.comparison, table.to_csv() if is_csv else table.to_latex())
        if self.per_image:
            write_atomically(self.per_image, evaluation.per_image.to_csv())
        if self.html:
            write_atomically(self.html, evaluation.to_html())
        if self.plot:
            metric = next(m for m in evaluation.metric_columns if self.plot_metric in (None, m.key))
            chart = evaluation.make_chart(metric, self.plot_axis)
            if not chart.panels:
                raise InputError(f"This data has no {metric.title} to plot. Change `plot_metric`.")
            write_atomically(
                self.plot, charts.render_chart(chart, charts.get_chart_format(self.plot))
            )
