"""The result of `edgejscc verify`: one row for each GPU path or baseline, and each component."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from edgejscc.bundle import AccuracyRecord
from edgejscc.enums import Choice, Component
from edgejscc.records import to_json
from edgejscc.tables import Column, Table

FORMAT_VERSION = 1


class Outcome(Choice):
    """The result of one check. A skipped check lacks its library or its graph."""

    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


class GraphSource(Choice):
    """What a row runs. All but BUNDLE are baselines."""

    BUNDLE = "edgejscc"
    PLAIN_EXPORT = "plain export"
    FP32_GRAPH = "onnx-fp32 graph"
    MODEL = "model"


@dataclass(frozen=True)
class VerificationRow:
    """The fields are JSON keys, which docs/boards.md defines."""

    source: GraphSource
    backend: str
    precision: str
    component: Component
    outcome: Outcome
    relative_error: float | None = None
    network_ms: float | None = None
    end_to_end_ms: float | None = None
    uses_cuda_graph: bool | None = None
    accuracy: AccuracyRecord | None = None
    message: str = ""

    @property
    def label(self) -> str:
        """The row's name without its component, such as "edgejscc, tensorrt fp16"."""
        return f"{self.source}, {self.backend} {self.precision}"


_COLUMNS = (
    Column("component", "Component"),
    Column("source", "Graph"),
    Column("backend", "Backend"),
    Column("precision", "Precision"),
    Column("outcome", "Result"),
    Column("relative_error", "Relative error", ".1e"),
    Column("loss", "Pair's loss (mean / worst)"),
    Column("network_ms", "Network ms", ".3f"),
    Column("end_to_end_ms", "End to end ms", ".3f"),
)


@dataclass(frozen=True)
class VerificationReport:
    """The rows, and the machine and package versions that produced them."""

    model: str
    pair_id: str
    size: tuple[int, int]
    system: dict[str, str]
    packages: dict[str, str]
    rows: tuple[VerificationRow, ...] = ()
    notes: tuple[str, ...] = ()
    is_complete: bool = False
    format_version: int = FORMAT_VERSION

    @property
    def passed(self) -> bool:
        """Whether one of the bundle's paths passed and none failed. Baselines do not count."""
        outcomes = {row.outcome for row in self.rows if row.source == GraphSource.BUNDLE}
        return self.is_complete and outcomes - {Outcome.SKIPPED} == {Outcome.PASSED}

    def to_json(self) -> dict[str, Any]:
        """Return the content of the result file."""
        return {"passed": self.passed, **to_json(self), "summary": self.summarize_speed()}

    def summarize_speed(self) -> list[str]:
        """Compare each component's fastest path with its fastest baseline, of those that passed."""
        lines = []
        for component in Component:
            rows = [r for r in self.rows if (r.component, r.outcome) == (component, Outcome.PASSED)]
            rows.sort(key=lambda row: row.network_ms or 0)
            path = next((row for row in rows if row.source == GraphSource.BUNDLE), None)
            baseline = next((row for row in rows if row.source != GraphSource.BUNDLE), None)
            if path and baseline and path.network_ms and baseline.network_ms:
                lines.append(
                    f"The fastest {component} ({path.backend} {path.precision}) is "
                    f"{baseline.network_ms / path.network_ms:.2f}x as fast as the fastest "
                    f"baseline ({baseline.label})."
                )
        return lines

    def build_table(self) -> Table:
        """Return the rows by component, with their messages as notes."""
        cells = []
        for row in sorted(self.rows, key=lambda row: row.component != Component.ENCODER):
            record = row.accuracy
            loss = record and f"{record.mean_drop:.3f} / {record.worst_drop:.3f} {record.unit}"
            cells.append(to_json(row) | {"loss": loss})
        messages = dict.fromkeys(f"{row.label}: {row.message}" for row in self.rows if row.message)
        title = f"{self.model} at {self.size[0]}x{self.size[1]}"
        if gpu := self.system.get("gpu", self.system.get("machine")):
            title += f" on {gpu}"
        return Table(title, _COLUMNS, cells, [*messages, *self.notes, *self.summarize_speed()])
