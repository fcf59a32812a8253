"""Per-image results of an evaluation: rows of scores, and saved reconstructions."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from edgejscc.evaluation.image_scores import DetailedImageMetric, add_ms_ssim_db
from edgejscc.evaluation.results import Measurement
from edgejscc.evaluation.summary import Row, make_columns, make_point_row
from edgejscc.tables import Column, Table
from edgejscc.tasks.base import Scores


class ImageRecorder:
    """Receives each image's result at each operating point.

    Args:
        names: Each image's path relative to the data set, by sample index.
        keep_rows: Whether to collect the rows for `make_table`.
        image_directory: The root of the saved reconstructions, or None to save none.
    """

    def __init__(
        self,
        names: Sequence[Path] = (),
        keep_rows: bool = False,
        image_directory: Path | None = None,
    ) -> None:
        self._names, self._keep_rows, self._image_directory = names, keep_rows, image_directory
        self._has_unique_stems = len({name.with_suffix("") for name in names}) == len(names)
        self._rows: list[Row] = []
        self._system_numbers: dict[str, int] = {}

    @property
    def saves_images(self) -> bool:
        return self._image_directory is not None

    def add_row(
        self, measurement: Measurement, sample_index: int, symbol_count: int, value_count: int
    ) -> None:
        """Record the scores of the most recent image of `measurement`, averaged over its trials."""
        if not self._keep_rows:
            return
        trials = [cast(DetailedImageMetric, metric).last_scores for metric in measurement.metrics]
        means: Scores = {}
        for key in trials[0]:
            values = [value for scores in trials if (value := scores[key]) is not None]
            means[key] = statistics.fmean(values) if values else None
        row = {"image": self._names[sample_index].as_posix(), **make_point_row(measurement)}
        row |= {"symbols": symbol_count, "achieved_cbr": symbol_count / value_count}
        self._rows.append(row | add_ms_ssim_db(means))

    def get_image_path(self, measurement: Measurement, sample_index: int, suffix: str) -> Path:
        """Return the path of a reconstruction. This requires `saves_images`."""
        system_name, (cbr, snr_db, assumed_snr_db) = measurement.system_name, measurement.point
        number = self._system_numbers.setdefault(system_name, len(self._system_numbers) + 1)
        system_directory = "-".join([str(number), *re.findall(r"[A-Za-z0-9]+", system_name)])[:100]
        point_directory = f"cbr{cbr.numerator}-{cbr.denominator}_snr{snr_db:.12g}"
        if assumed_snr_db is not None:
            point_directory += f"_assumed{assumed_snr_db:.12g}"
        name = self._names[sample_index]
        name = name.with_name((name.stem if self._has_unique_stems else name.name) + suffix)
        return cast(Path, self._image_directory) / system_directory / point_directory / name

    def make_table(self, metric_columns: Sequence[Column]) -> Table:
        """Return one row for each image, system and operating point."""
        keys = {key for row in self._rows[:1] for key in row}
        columns = [column for column in make_columns(metric_columns) if column.key in keys]
        return Table("Per-image results", [Column("image", "Image"), *columns], self._rows)
