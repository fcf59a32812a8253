"""Benchmark results: one row for each component and execution configuration."""

from __future__ import annotations

import functools
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from edgejscc.bundle import Manifest, Variant
from edgejscc.bundle.coverage import compute_mac_fractions
from edgejscc.enums import Choice, Component, Device, Precision
from edgejscc.errors import InputError
from edgejscc.records import from_json, is_newer, to_json
from edgejscc.tables import Column, Table

FORMAT_VERSION = 1
MAX_REPORT_BYTES = 16 * 2**20


class RowKind(Choice):
    """The origin of a row's figures. COUNTED is for a submodule, which has only exact costs."""

    MEASURED = "measured"
    ESTIMATE = "estimate"
    COUNTED = "counted"


@dataclass(frozen=True)
class BenchRow:
    """The figures of `part`, a component or a submodule. docs/bench.md defines the fields.

    An estimate sets `source` and the `estimated_` fields, and none of the measured fields.
    """

    model: str
    pair_id: str
    part: str
    size: str
    parameters: int
    macs: int
    flops: int
    kind: RowKind = RowKind.COUNTED
    machine: str | None = None
    backend: str | None = None
    precision: str | None = None
    device: str | None = None
    threads: int | None = None
    storage_mb: float | None = None
    p50_ms: float | None = None
    p95_ms: float | None = None
    p99_ms: float | None = None
    images_per_s: float | None = None
    runs: int | None = None
    cold_start_ms: float | None = None
    peak_memory_mb: float | None = None
    gpu_memory_mb: float | None = None
    watts: float | None = None
    joules_per_image: float | None = None
    cpu_mhz: float | None = None
    gpu_mhz: float | None = None
    celsius: float | None = None
    estimated_ms: float | None = None
    source: str | None = None
    power_budget_watts: float | None = None
    estimated_network_ms_min: float | None = None
    estimated_network_ms_max: float | None = None
    estimated_host_ms_min: float | None = None
    estimated_host_ms_max: float | None = None
    estimated_joules_min: float | None = None
    estimated_joules_max: float | None = None
    estimated_memory_mb_min: float | None = None
    estimated_memory_mb_max: float | None = None
    reduced_mac_percent: float | None = None

    @staticmethod
    def from_manifest(
        manifest: Manifest, part: str, size: tuple[int, int], variant: Variant | None, **values: Any
    ) -> BenchRow:
        """Return the exact costs of `part` for an image of (H, W) `size`, plus `values` fields."""
        cost = manifest.costs[part]
        if variant and part in variant.graphs:
            values["storage_mb"] = manifest.files[variant.graphs[part]].bytes / 1e6
            fraction = compute_mac_fractions(manifest, variant).get(Component(part))
            values["reduced_mac_percent"] = None if fraction is None else round(100 * fraction, 1)
        macs = cost.count_macs(*size)
        names = (manifest.label, manifest.pair_id, part, f"{size[0]}x{size[1]}")
        return BenchRow(*names, cost.parameters, macs, 2 * macs, **values)


_COST_COLUMNS = (
    Column("model", "Model"),
    Column("part", "Part"),
    Column("size", "Image"),
    Column("parameters", "Parameters", ","),
    Column("gmac", "GMAC", ".4g"),
    Column("gflop", "GFLOP", ".4g"),
    Column("storage", "Storage MB"),
)
# If one of these is equal in every row, it moves into the title.
_SETTING_COLUMNS = (
    Column("model", "Model"),
    Column("size", "Image"),
    Column("machine", "Machine"),
    Column("threads", "Threads"),
)
# Each shows the range between two fields, whose names add "_min" and "_max" to its key.
_ESTIMATE_COLUMNS = (
    Column("estimated_network_ms", "ESTIMATE ms: network", "s"),
    Column("estimated_host_ms", "ESTIMATE ms: outside it", "s"),
    Column("estimated_joules", "ESTIMATE J per image", "s"),
    Column("estimated_memory_mb", "ESTIMATE MB", "s"),
)
_SPEED_COLUMNS = (
    Column("part", "Component"),
    Column("execution", "Backend"),
    Column("reduced_mac_percent", "% of MACs lowered", ".0f"),
    Column("p50_ms", "p50 ms", ".2f"),
    Column("p95_ms", "p95 ms", ".2f"),
    Column("p99_ms", "p99 ms", ".2f"),
    Column("images_per_s", "Per s", ".1f"),
    Column("cold_start_ms", "Cold ms", ".0f"),
    Column("peak_memory_mb", "Peak MB", ".0f"),
    Column("gpu_memory_mb", "GPU MB", ".0f"),
    Column("watts", "W", ".2f"),
    Column("joules_per_image", "J per image", ".3g"),
    *_ESTIMATE_COLUMNS,
)


@dataclass(frozen=True)
class BenchReport:
    """Rows, and the result of `describe_machine` for each machine that measured some."""

    rows: tuple[BenchRow, ...]
    machines: tuple[dict[str, str], ...] = ()
    notes: tuple[str, ...] = ()
    format_version: int = FORMAT_VERSION

    @staticmethod
    def merge(reports: Iterable[BenchReport]) -> BenchReport:
        """Concatenate `reports` in order, without duplicates."""
        rows, machines, notes = {}, {}, {}
        for report in reports:
            rows.update(dict.fromkeys(report.rows))
            machines.update({str(machine): machine for machine in report.machines})
            notes.update(dict.fromkeys(report.notes))
        return BenchReport(tuple(rows), tuple(machines.values()), tuple(notes))

    @staticmethod
    def parse(content: bytes, origin: object) -> BenchReport:
        """Parse a JSON report, or raise an `InputError` that names `origin`."""
        try:
            if len(content) > MAX_REPORT_BYTES:
                raise ValueError(f"it is over {MAX_REPORT_BYTES // 2**20} MB")
            values = json.loads(content)
            if not is_newer(values, "format_version", FORMAT_VERSION):
                return from_json(BenchReport, values)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(
                f"{origin} is not a benchmark result ({error}). Use a file from 'bench --json'."
            ) from error
        raise InputError(f"{origin} was written by a newer edgejscc. Upgrade to read it.")

    @staticmethod
    def read(path: Path) -> BenchReport:
        """Read a JSON report, or raise `InputError`."""
        try:
            with path.open("rb") as file:
                return BenchReport.parse(file.read(MAX_REPORT_BYTES + 1), path)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error

    def to_json(self) -> dict[str, Any]:
        """Return the JSON value that `parse` reads."""
        return dict(to_json(self))

    def to_csv(self) -> str:
        """Return every field of every row as CSV."""
        columns = [Column(item.name, item.name) for item in fields(BenchRow)]
        return Table("", columns, to_json(self.rows)).to_csv()

    def to_latex(self) -> str:
        """Return both tables of `make_tables` as LaTeX."""
        return "\n".join(table.to_latex() for table in self.make_tables())

    def make_tables(self) -> tuple[Table, Table]:
        """Return the cost table and the speed table, for display."""
        return self._make_cost_table(), self._make_speed_table()

    @functools.cached_property
    def _pairs_per_model(self) -> Counter[str]:
        return Counter(model for model, _ in {(row.model, row.pair_id) for row in self.rows})

    def _format_row(self, row: BenchRow) -> dict[str, Any]:
        """Return the row's table cells. The pair id distinguishes weights of the same model."""
        is_ambiguous = self._pairs_per_model[row.model] > 1
        words = (row.backend, row.precision, None if row.device == Device.CPU else row.device)
        thread_unit = "thread" if row.threads == 1 else "threads"
        ranges = {column.key: _format_range(row, column.key) for column in _ESTIMATE_COLUMNS}
        return dict(to_json(row)) | {
            **ranges,
            "model": f"{row.model} {row.pair_id[:8]}" if is_ambiguous else row.model,
            "execution": " ".join(filter(None, words)),
            "threads": row.threads and f"{row.threads} {thread_unit}",
        }

    def _make_cost_table(self) -> Table:
        parts: dict[tuple[str, ...], list[BenchRow]] = {}
        for row in self.rows:
            parts.setdefault((row.pair_id, row.part, row.size), []).append(row)
        cells = []
        for rows in parts.values():
            costs = {"gmac": rows[0].macs / 1e9, "gflop": rows[0].flops / 1e9}
            cells.append(self._format_row(rows[0]) | costs | {"storage": _format_storage(rows)})
        note = "MACs count convolutions and dense layers; a MAC is 2 FLOPs."
        return Table("Costs", _COST_COLUMNS, cells, [note])

    def _make_speed_table(self) -> Table:
        rows = [self._format_row(row) for row in self.rows if row.kind != RowKind.COUNTED]
        has_only_estimates = {row["kind"] for row in rows} == {RowKind.ESTIMATE}
        title = ["ESTIMATES" if has_only_estimates else "Speed"]
        columns = []
        for column in _SETTING_COLUMNS:
            values = {row[column.key] for row in rows} - {None}
            if len(values) <= 1:
                title.extend(values)
            else:
                columns.append(column)
        columns += [c for c in _SPEED_COLUMNS if any(row[c.key] is not None for row in rows)]
        machine_notes = (
            "; ".join(f"{key.replace('_', ' ')}: {text}" for key, text in machine.items()) + "."
            for machine in self.machines
        )
        sources = dict.fromkeys(f"{r.machine}: {r.source}." for r in self.rows if r.source)
        return Table(", ".join(title), columns, rows, [*machine_notes, *sources, *self.notes])


def _format_range(row: BenchRow, key: str) -> str | None:
    low, high = getattr(row, f"{key}_min"), getattr(row, f"{key}_max")
    if low is not None and high is not None:
        return f"{low:g} to {high:g}"
    # A report of release 0.4.0 or earlier has only the network's lower bound.
    has_lower_bound = key == "estimated_network_ms" and row.estimated_ms is not None
    return f"over {row.estimated_ms:.2g}" if has_lower_bound else None


def _format_storage(rows: Sequence[BenchRow]) -> str | None:
    """List each distinct graph size with its precision. bf16 executes the FP32 graph."""
    sizes = (
        f"{row.storage_mb:.2f} "
        f"{Precision.FP32 if row.precision == Precision.BF16 else row.precision}"
        for row in rows
        if row.storage_mb is not None
    )
    return ", ".join(dict.fromkeys(sizes)) or None
