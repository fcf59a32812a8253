"""Reduces measurements to rows with confidence intervals, and rows to table columns and charts."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from edgejscc.evaluation.results import Chart, Curve, Measurement
from edgejscc.link.channels import Channel, compute_airtime
from edgejscc.tables import Column, Table

Row = dict[str, Any]
CONFIDENCE = 0.95
INTERVAL_SUFFIX = "_ci95"
DIFFERENCE_SUFFIX = "_minus_first"
ENGINE_COLUMNS = (Column("engine", "Engine"), Column("precision", "Precision"))
# Marks a row that only locates a step of a digital link's curve, and is not a point of the grid.
STEP_KEY = "is_step"
# A model that selects its rate is compared at a point only if it is this close to the point's CBR.
_MAX_RELATIVE_CBR_ERROR = 0.01
_MISMATCH_LINE_STYLES = ("--", ":", "-.")


@functools.cache
def compute_student_quantile(degrees_of_freedom: int) -> float:
    """Return the t for which Student's distribution has probability `CONFIDENCE` in [-t, t]."""
    # With t = sqrt(n) * tan(angle) for n degrees, the density is proportional to cos(angle)^(n-1).
    angles = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees_of_freedom - 1))
    angle = np.interp(CONFIDENCE * mass[-1], mass, angles[1:])
    return math.sqrt(degrees_of_freedom) * math.tan(angle)


def compute_half_width(values: Sequence[float]) -> float | None:
    """Return the half-width of the mean's confidence interval, or None for a single value."""
    if len(values) < 2:
        return None
    quantile = compute_student_quantile(len(values) - 1)
    return quantile * statistics.stdev(values) / math.sqrt(len(values))


def make_point_row(measurement: Measurement) -> Row:
    """Return the keys that identify the system, its engine and the operating point."""
    point = measurement.point
    row = {"system": measurement.system_name, **point._asdict(), "cbr": str(point.cbr)}
    return row | {"engine": measurement.engine, "precision": measurement.precision}


def _is_at_nominal_cbr(measurement: Measurement) -> bool:
    if measurement.own_rate_symbol_count is None:
        return True
    cbr = measurement.own_rate_symbol_count / measurement.source_value_count
    return math.isclose(cbr, measurement.point.cbr, rel_tol=_MAX_RELATIVE_CBR_ERROR)


def summarize_measurements(
    measurements: Sequence[Measurement], metric_columns: Sequence[Column], channel: Channel
) -> list[Row]:
    """Return one row for each measurement, with the keys of `make_columns`.

    The first metric is also reported as its difference from the first system's, paired by trial.
    """
    rows, headline_key, first_system_scores = [], metric_columns[0].key, {}
    for measurement in measurements:
        point, trials = measurement.point, [metric.compute() for metric in measurement.metrics]
        row = make_point_row(measurement)
        for column in metric_columns:
            row |= _estimate_mean(column.key, [scores[column.key] for scores in trials])
        headlines = [scores[headline_key] for scores in trials]
        differences: list[float | None] = [None]
        if not _is_at_nominal_cbr(measurement):
            headlines = [None]
        if measurement.system_name == measurements[0].system_name:
            first_system_scores[point] = headlines
        elif None not in (*headlines, *first_system_scores.get(point, [None])):
            differences = (np.array(headlines) - np.array(first_system_scores[point])).tolist()
        row |= _estimate_mean(headline_key + DIFFERENCE_SUFFIX, differences)
        row["scheme"] = measurement.scheme
        row["symbols"] = measurement.symbol_count / measurement.image_count
        row["achieved_cbr"] = measurement.symbol_count / measurement.source_value_count
        row["side_symbols"] = measurement.side_symbol_count / measurement.image_count or None
        if channel.symbol_rate:
            airtime = compute_airtime(round(row["symbols"]), channel.symbol_rate, channel.orbit)
            row |= {key: airtime[key] for key in ("airtime_s", "images_per_pass")}
        rows.append(row)
    return rows


def _estimate_mean(key: str, trial_scores: Sequence[float | None]) -> Row:
    values = [value for value in trial_scores if value is not None]
    if len(values) < len(trial_scores):
        return {key: None, key + INTERVAL_SUFFIX: None}
    return {key: statistics.fmean(values), key + INTERVAL_SUFFIX: compute_half_width(values)}


def make_columns(metric_columns: Sequence[Column]) -> list[Column]:
    """Return every column of the results table, with an interval after each score."""
    headline, *others = metric_columns
    difference = Column(headline.key + DIFFERENCE_SUFFIX, "vs first", "+" + headline.format)
    score_columns = []
    for column in (headline, difference, *others):
        interval = Column(column.key + INTERVAL_SUFFIX, "±", column.format.lstrip("+"))
        score_columns += [column, interval]
    return [
        Column("system", "System"),
        Column("cbr", "CBR"),
        Column("snr_db", "SNR dB", "g"),
        Column("assumed_snr_db", "Assumed", "g"),
        *score_columns,
        Column("scheme", "Scheme"),
        Column("symbols", "Symbols", ",.0f"),
        Column("achieved_cbr", "Achieved CBR", ".4g"),
        Column("airtime_s", "Airtime s", ".3g"),
        Column("images_per_pass", "Per pass", ","),
        Column("side_symbols", "Side symbols", ",.0f"),
        *ENGINE_COLUMNS,
    ]


def select_nonempty_columns(columns: Iterable[Column], rows: Sequence[Row]) -> list[Column]:
    """Return the columns that have a value in at least one row."""
    return [column for column in columns if any(row.get(column.key) is not None for row in rows)]


def format_system_label(row: Row) -> str:
    """Return the system's name, with its engine and precision if `row` has them."""
    execution = ", ".join(row[column.key] for column in ENGINE_COLUMNS if row.get(column.key))
    return f"{row['system']} ({execution})" if execution else row["system"]


def _make_curve(
    label: str, group: str, rows: Sequence[Row], x_key: str, metric: Column, style: str = "-"
) -> Curve:
    x, y = [row[x_key] for row in rows], [row[metric.key] for row in rows]
    error = [row.get(metric.key + INTERVAL_SUFFIX) or 0.0 for row in rows]
    marker_indices = [index for index, row in enumerate(rows) if not row.get(STEP_KEY)]
    return Curve(label, group, x, y, error, style, marker_indices)


def make_chart(rows: Sequence[Row], metric: Column) -> Chart:
    """Plot `metric` against SNR: a panel per CBR, or one panel if no system has every CBR."""
    series: dict[tuple[str, str, float | None], list[Row]] = {}
    for row in sorted(rows, key=lambda row: row["snr_db"]):
        if row[metric.key] is not None:
            key = format_system_label(row), row["cbr"], row["assumed_snr_db"]
            series.setdefault(key, []).append(row)
    cbrs = {cbr for _, cbr, _ in series}
    has_common_cbrs = any(
        cbrs == {cbr for other, cbr, _ in series if other == system} for system, _, _ in series
    )
    assumed_snrs_db = list(dict.fromkeys(snr_db for _, _, snr_db in series if snr_db is not None))
    panels: dict[str, list[Curve]] = {}
    for (system, cbr, assumed_snr_db), points in series.items():
        label = group = system if has_common_cbrs else f"{system}, CBR {cbr}"
        style = "-"
        if assumed_snr_db is not None:
            label += f", {points[0].get('scheme') or 'set'} for {assumed_snr_db:g} dB"
            style_index = assumed_snrs_db.index(assumed_snr_db) % len(_MISMATCH_LINE_STYLES)
            style = _MISMATCH_LINE_STYLES[style_index]
        curve = _make_curve(label, group, points, "snr_db", metric, style)
        panels.setdefault(f"CBR {cbr}" if has_common_cbrs else "", []).append(curve)
    return Chart(f"{metric.title} against SNR", "Channel SNR dB", metric.title, panels)


def make_cbr_chart(rows: Sequence[Row], metric: Column) -> Chart:
    """Plot `metric` against the achieved CBR, with a panel per SNR and no mismatch sweeps."""
    series: dict[tuple[float, str], list[Row]] = {}
    for row in sorted(rows, key=lambda row: row["snr_db"]):
        if row[metric.key] is not None and row["assumed_snr_db"] is None:
            series.setdefault((row["snr_db"], format_system_label(row)), []).append(row)
    panels: dict[str, list[Curve]] = {}
    for (snr_db, label), points in series.items():
        points.sort(key=lambda row: row["achieved_cbr"])
        curve = _make_curve(label, label, points, "achieved_cbr", metric)
        panels.setdefault(f"SNR {snr_db:g} dB", []).append(curve)
    return Chart(f"{metric.title} against CBR", "Achieved CBR", metric.title, panels)


def make_comparison_table(rows: Sequence[Row], metric: Column, costs: Table) -> Table:
    """Join `metric` at each SNR with the rows of `costs`: one row for each system and CBR."""
    costs_by_system = {row["system"]: row for row in costs.rows}
    series: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        if row["assumed_snr_db"] is None:
            series.setdefault((row["system"], row["cbr"]), []).append(row)
    score_columns = {
        snr_db: Column(f"{metric.key}_at_{snr_db:.12g}_db", f"{snr_db:g} dB", metric.format)
        for snr_db in sorted({row["snr_db"] for row in rows})
    }
    joined_rows = []
    for (system, _), points in series.items():
        joined = {key: points[0][key] for key in ("system", "engine", "precision", "cbr")}
        joined["achieved_cbr"] = statistics.fmean(row["achieved_cbr"] for row in points)
        joined |= {score_columns[row["snr_db"]].key: row[metric.key] for row in points}
        joined_rows.append(joined | costs_by_system.get(system, {}))
    columns = [Column("system", "System"), *ENGINE_COLUMNS, Column("cbr", "CBR")]
    columns += [Column("achieved_cbr", "Achieved CBR", ".4g"), *score_columns.values()]
    title = f"{metric.title} at each SNR, and costs"
    return Table(title, [*columns, *costs.columns], joined_rows, costs.notes)
