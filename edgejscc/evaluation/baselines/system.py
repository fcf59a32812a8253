"""An image codec over a capacity-achieving link, and over LDPC with adaptive and fixed schemes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from edgejscc.errors import InputError, import_optional, summarize_error
from edgejscc.evaluation.baselines.codecs import CODECS
from edgejscc.evaluation.baselines.rate_distortion import RateDistortionCurve
from edgejscc.evaluation.baselines.schemes import (
    ModulationCodingScheme,
    compute_capacity,
    load_thresholds,
    select_scheme,
)
from edgejscc.evaluation.config import EvaluationConfig
from edgejscc.evaluation.image_scores import DetailedImageMetric, count_valid_values
from edgejscc.evaluation.results import Measurement
from edgejscc.evaluation.systems import System
from edgejscc.imaging.io import write_image
from edgejscc.rate import compute_symbol_budget
from edgejscc.tasks.base import OperatingPoint, Sample
from edgejscc.tasks.reconstruction.metric import render_thumbnail

BASELINE_NOTES = (
    "Digital links use the whole symbol budget for image data: no container, pilots or checksums.",
    "An LDPC scheme delivers every bit from its simulated threshold upward. Below it, or if no "
    "file fits, the result is the source's mean color.",
    "A digital link's scores are interpolated to the exact budget. Its images mix blocks of two "
    "adjacent quality levels, to the same PSNR.",
)


class _DigitalLink(NamedTuple):
    measurement: Measurement
    metric: DetailedImageMetric
    bits_per_symbol: float


class DigitalSystem(System):
    """Separate source and channel coding with the image codec `codec_name`, a key of `CODECS`.

    A point's assumed SNR selects the LDPC scheme, which fails below its threshold (cliff effect).

    Attributes:
        step_measurements: The LDPC links on both sides of each threshold, for charts.
    """

    def __init__(self, codec_name: str, config: EvaluationConfig) -> None:
        if codec_name not in CODECS:
            raise InputError(
                f"Invalid `baselines` '{codec_name}'. Use one of: {', '.join(CODECS)}."
            )
        if not config.channel.is_awgn_after_amplifier or config.link:
            raise InputError(
                "The digital baselines require plain AWGN with no link layer, and accept 'amp'. "
                "Omit `baselines`, or `channel` and `link`."
            )
        if codec_name == "hevc":
            import_optional("pillow_heif", "baselines")
        self._codec, back_off_db = CODECS[codec_name], config.channel.amplifier_back_off_db
        self._config = config
        self._links = [
            self._make_link("at capacity", point, compute_capacity(point.snr_db, back_off_db))
            for point in config.list_points()
            if point.assumed_snr_db is None
        ]
        self._links += map(self._make_ldpc_link, config.list_points())
        self._step_links = list(map(self._make_ldpc_link, self._list_step_points()))
        self.measurements = [link.measurement for link in self._links]
        self.step_measurements = [link.measurement for link in self._step_links]

    def _list_step_points(self) -> list[OperatingPoint]:
        config, back_off_db = self._config, self._config.channel.amplifier_back_off_db
        snr_range = min(config.snrs_db), max(config.snrs_db)
        schemes_by_sweep: dict[float | None, Sequence[ModulationCodingScheme]] = {
            snr_db: [select_scheme(snr_db, back_off_db)] for snr_db in config.assumed_snrs_db
        }
        schemes_by_sweep[None] = load_thresholds().schemes
        return [
            OperatingPoint(cbr, snr_db, assumed_snr_db)
            for assumed_snr_db, schemes in schemes_by_sweep.items()
            for scheme in schemes
            for snr_db in scheme.bracket_threshold(*snr_range, back_off_db)
            for cbr in config.cbrs
        ]

    def _make_ldpc_link(self, point: OperatingPoint) -> _DigitalLink:
        back_off_db = self._config.channel.amplifier_back_off_db
        scheme = select_scheme(point.transmitter_snr_db, back_off_db)
        bits_per_symbol = scheme.efficiency * scheme.is_decodable(point.snr_db, back_off_db)
        return self._make_link("+ LDPC", point, bits_per_symbol, str(scheme))

    def _make_link(
        self, name: str, point: OperatingPoint, bits_per_symbol: float, scheme: str | None = None
    ) -> _DigitalLink:
        metric = DetailedImageMetric()
        measurement = Measurement(
            f"{self._codec.name} {name}", point, [metric], scheme, engine=self._codec.library
        )
        return _DigitalLink(measurement, metric, bits_per_symbol)

    def update(
        self, sample: Sample, sample_index: int, gallery_points: Collection[OperatingPoint] = ()
    ) -> None:
        """Score `sample` at each link's bit budget. No noise is simulated."""
        image, white_level = sample.source.pixels, sample.source.white_level
        if (image.dtype, white_level) != (np.uint8, 255) or image.shape[2] not in (1, 3):
            raise InputError(
                f"The digital baselines require 8-bit gray or RGB, not {image.shape[2]} bands "
                f"with a white level of {white_level}. Omit `baselines`."
            )
        valid, valid_count = sample.source.get_valid_mask(), count_valid_values(sample.source)
        curve = RateDistortionCurve(self._codec, image, valid, self._config.image_scorer)
        for index, (measurement, metric, bits_per_symbol) in enumerate(
            self._links + self._step_links
        ):
            symbol_count = compute_symbol_budget(measurement.point.cbr, image.shape)
            measurement.count_image(symbol_count, image.size)
            bit_budget = symbol_count * bits_per_symbol
            try:
                metric.add_image(curve.interpolate_scores(bit_budget), valid_count)
            except (RuntimeError, ValueError, OSError, EOFError) as error:
                raise InputError(
                    f"{self._codec.name} failed ({summarize_error(error)}). Omit `baselines`."
                ) from error
            if index >= len(self._links):
                continue
            self.recorder.add_row(measurement, sample_index, symbol_count, image.size)
            if measurement.point in gallery_points or self.recorder.saves_images:
                decoded = curve.reconstruct_image(bit_budget)
                if measurement.point in gallery_points:
                    measurement.thumbnails[sample_index] = render_thumbnail(sample.source, decoded)
                if self.recorder.saves_images:
                    path = self.recorder.get_image_path(measurement, sample_index, ".png")
                    write_image(path, decoded)
