"""The measurements of an evaluation, and the data of its charts and galleries."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from edgejscc.tasks.base import Metric, OperatingPoint, Thumbnail


@dataclass
class Measurement:
    """The totals of one system at one operating point.

    Attributes:
        metrics: One for each trial, or a single one if the result does not depend on noise.
        scheme: A digital system's modulation and code rate.
        engine: The backend and device that ran the model, or a digital system's codec library.
        precision: The model's compute precision.
        side_symbol_count: The symbols of side information, whether or not `symbol_count` has them.
        own_rate_symbol_count: The payload symbols of a model that selects its rate, else None.
        thumbnails: The decoded results for the report, by sample index.
    """

    system_name: str
    point: OperatingPoint
    metrics: Sequence[Metric[Any]]
    scheme: str | None = None
    image_count: int = 0
    symbol_count: int = 0
    source_value_count: int = 0
    engine: str | None = None
    precision: str | None = None
    side_symbol_count: int = 0
    own_rate_symbol_count: int | None = None
    thumbnails: dict[int, Thumbnail] = field(default_factory=dict)

    def count_image(self, symbol_count: int, source_value_count: int) -> None:
        """Add one image's transmitted complex symbols, and its H * W * C source values."""
        self.image_count += 1
        self.symbol_count += symbol_count
        self.source_value_count += source_value_count


class Curve(NamedTuple):
    """One line of a chart. A `group` shares a color, and `style` is a Matplotlib line style.

    `marker_indices` selects the points that get a marker; by default, all of them.
    """

    label: str
    group: str
    x: Sequence[float]
    y: Sequence[float]
    error: Sequence[float] | None = None
    style: str = "-"
    marker_indices: Sequence[int] | None = None


class Chart(NamedTuple):
    """Subplots with a shared y axis. `panels` maps each title to its curves."""

    title: str
    x_label: str
    y_label: str
    panels: dict[str, list[Curve]]


class Gallery(NamedTuple):
    """`rows` maps each row's title to its (system name, thumbnail) pairs."""

    title: str
    rows: dict[str, list[tuple[str, Thumbnail]]]
