"""The systems that `eval` compares, and the pass over the data set that updates them."""

from __future__ import annotations

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from edgejscc.bundle import Bundle
from edgejscc.enums import TaskType
from edgejscc.errors import InputError
from edgejscc.evaluation.config import EvaluationConfig
from edgejscc.evaluation.evaluator import Evaluator, PointResult
from edgejscc.evaluation.gate import predict_noiseless
from edgejscc.evaluation.image_scores import DetailedImageMetric, has_image_metric
from edgejscc.evaluation.rates import count_side_symbols, has_side_information
from edgejscc.evaluation.recorder import ImageRecorder
from edgejscc.evaluation.results import Gallery, Measurement
from edgejscc.imaging.rasters import SourceImage
from edgejscc.rate import clamp_cbr, validate_cbr
from edgejscc.runtime.budget import get_budget_notes
from edgejscc.runtime.decoder import Decoder
from edgejscc.runtime.encoder import Encoder
from edgejscc.runtime.execution import ExecutionOptions
from edgejscc.runtime.pair import open_pair
from edgejscc.tables import Column, Table
from edgejscc.tasks.base import DatasetItem, Metric, OperatingPoint, Sample, Thumbnail
from edgejscc.tasks.registry import create_task
from edgejscc.tasks.result import DecodeResult

logger = logging.getLogger(__name__)
CodecPair = tuple[Encoder, Decoder]


class System(ABC):
    """A way to transmit images, with one measurement for each of its operating points.

    Attributes:
        recorder: Receives each image's results. The default discards them.
    """

    measurements: Sequence[Measurement]
    recorder = ImageRecorder()

    @abstractmethod
    def update(
        self, sample: Sample, sample_index: int, gallery_points: Collection[OperatingPoint] = ()
    ) -> None:
        """Add `sample` to every measurement, with a thumbnail at each of `gallery_points`."""


class JsccSystem(System):
    """A bundle's encoder, the channel, and its decoder.

    Args:
        name: The label of this system's rows.
        pair: The encoder and the decoder at the two ends of the channel.
        config: The grid, the channel and the seeds.
        cbrs: Overrides `config.cbrs`.
        task_pair: A task model that runs on the images that `pair` decodes, at its highest SNR
            and CBR and with no channel. Its results are scored instead of the images.
    """

    def __init__(
        self,
        name: str,
        pair: CodecPair,
        config: EvaluationConfig,
        cbrs: Sequence[Fraction] | None = None,
        task_pair: CodecPair | None = None,
    ) -> None:
        self.encoder, self.decoder = pair
        manifest = self.encoder.manifest
        if config.free_side_information and has_side_information(manifest):
            name += " (free side information)"
        self.name, self._config, self._task_pair = name, config, task_pair
        self._task = create_task((task_pair or pair)[0].manifest)
        self._components = [*pair, *(task_pair or ())]
        self._mac_count = 0
        selects_own_rate = manifest.model_info.selects_own_rate
        if not selects_own_rate:
            for cbr in cbrs or config.cbrs:
                validate_cbr(cbr, manifest.cbr_range)
        points = config.list_points(cbrs)
        self.evaluator = Evaluator(
            *pair,
            points,
            self._create_metric,
            trial_count=config.trial_count,
            channel=config.channel,
            link=config.link,
            blind_decoder=config.blind_decoder,
            get_prediction=self._get_prediction,
        )
        routes = [component.route for component in self._components]
        engine = " / ".join(dict.fromkeys(f"{r.backend} on {r.device}" for r in routes))
        precision = " / ".join(dict.fromkeys(str(route.precision) for route in routes))
        self.measurements = [
            Measurement(
                name,
                point,
                metrics,
                engine=engine,
                precision=precision,
                own_rate_symbol_count=0 if selects_own_rate else None,
            )
            for point, metrics in zip(points, self.evaluator.metrics, strict=True)
        ]
        self._budget_notes: list[str] = []

    def update(
        self, sample: Sample, sample_index: int, gallery_points: Collection[OperatingPoint] = ()
    ) -> None:
        """Transmit `sample` at every point, with the seeds of `sample_index`."""

        def record_point(result: PointResult) -> None:
            measurement = self.measurements[result.point_index]
            self._record_image(measurement, sample_index, result)
            self._budget_notes = self._budget_notes or [
                f"{self.name}, first on {sample.name}: {note}"
                for note in get_budget_notes(self.encoder.manifest, result.header)
            ]
            if measurement.point in gallery_points:
                thumbnail = self._task.render_thumbnail(sample.source, result.prediction)
                if result.prediction is None:
                    thumbnail = Thumbnail(np.zeros_like(thumbnail.pixels), "Frame lost")
                measurement.thumbnails[sample_index] = thumbnail

        self.evaluator.update(sample, self._config.make_noise_seeds(sample_index), record_point)
        height, width, _ = sample.source.pixels.shape
        self._mac_count += sum(
            part.manifest.costs[part.component].count_macs(height, width)
            for part in self._components
        )

    def get_costs(self) -> dict[str, Any]:
        """Return the row of `make_cost_summary`. It requires at least one `update`."""
        parts, evaluator = self._components, self.evaluator
        files = (part.manifest.files[part.variant.graphs[part.component]] for part in parts)
        return {
            "system": self.name,
            "parameters": sum(part.manifest.costs[part.component].parameters for part in parts),
            "gflop": 2 * self._mac_count / self.measurements[0].image_count / 1e9,
            "encode_ms": evaluator.encode_time.median_ms,
            "decode_ms": evaluator.decode_time.median_ms,
            "storage_mb": sum(file.bytes for file in files) / 1e6,
        }

    def get_warnings(self) -> list[str]:
        """Return the notes on padding, lost frames and clamped SNRs."""
        manifest, notes = self.encoder.manifest, list(self._budget_notes)
        if lost_count := self.evaluator.lost_frame_count:
            notes.append(
                f"{self.name}: {lost_count} of {self.evaluator.decode_time.count} frames were "
                "lost, and are scored as failures."
            )
        snrs_db = (*self._config.snrs_db, *self._config.assumed_snrs_db)
        if any(manifest.clamp_snr(snr_db) != snr_db for snr_db in snrs_db):
            min_db, max_db = manifest.snr_db_range
            notes.append(
                f"{manifest.label} is trained for {min_db:g} to {max_db:g} dB. "
                "Its SNR input was clamped to that range."
            )
        return notes

    def _create_metric(self) -> Metric[Any]:
        if self._task_pair is None and has_image_metric(self.encoder.task):
            return DetailedImageMetric(self._config.image_scorer)
        return self._task.create_metric()

    def _record_image(
        self, measurement: Measurement, sample_index: int, result: PointResult
    ) -> None:
        header, value_count = result.header, math.prod(result.header.shape)
        side_count = count_side_symbols(self.encoder.manifest, header)
        free_count = side_count if self._config.free_side_information else 0
        symbol_count = result.symbol_count - free_count
        measurement.count_image(symbol_count, value_count)
        measurement.side_symbol_count += side_count
        if measurement.own_rate_symbol_count is not None:
            measurement.own_rate_symbol_count += header.symbol_count - free_count
        self.recorder.add_row(measurement, sample_index, symbol_count, value_count)
        if self.recorder.saves_images and result.prediction is not None:
            suffix = self._task.get_default_suffix(header)
            path = self.recorder.get_image_path(measurement, sample_index, suffix)
            self._task.write_result(path, DecodeResult(result.prediction, header))

    def _get_prediction(self, result: DecodeResult[Any]) -> Any:
        if self._task_pair is None:
            return result.value
        header = result.header
        return predict_noiseless(self._task_pair, result.value, header.white_level, header.metadata)


def create_jscc_systems(
    bundles: Sequence[Bundle],
    engines: Sequence[ExecutionOptions],
    config: EvaluationConfig,
    cbrs_by_bundle: Sequence[Sequence[Fraction]],
) -> list[JsccSystem]:
    """Return a system for each bundle and each distinct execution that `engines` select.

    A name is the model's, followed by whatever distinguishes the system from the others.
    """
    systems = []
    for bundle, name, cbrs in zip(
        bundles, _make_unique_names(bundles), cbrs_by_bundle, strict=True
    ):
        pairs = (open_pair(bundle, **asdict(options)) for options in dict.fromkeys(engines))
        # Different options, such as auto and fp32, can select the same execution.
        distinct_pairs = {(pair[0].route, pair[1].route): pair for pair in pairs}.values()
        fields = zip(*(encoder.route for encoder, _ in distinct_pairs), strict=True)
        varying_fields = [values for values in fields if len(set(values)) > 1]
        for pair, *suffixes in zip(distinct_pairs, *varying_fields, strict=True):
            systems.append(JsccSystem(" ".join([name, *suffixes]), pair, config, cbrs))
    return systems


def _make_unique_names(bundles: Sequence[Bundle]) -> list[str]:
    """Return the model labels. Duplicates get the bundle's file name, or else its whole path."""
    names = [bundle.manifest.label for bundle in bundles]
    file_names = [bundle.path.absolute().name for bundle in bundles]
    for qualifiers in (file_names, [str(bundle.path) for bundle in bundles]):
        names = [
            f"{bundle.manifest.label} ({qualifier})" if names.count(name) > 1 else name
            for bundle, name, qualifier in zip(bundles, names, qualifiers, strict=True)
        ]
    return names


def create_cascaded_system(
    codec: Bundle,
    task_system: JsccSystem,
    options: ExecutionOptions,
    config: EvaluationConfig,
    cbrs: Sequence[Fraction] = (),
) -> JsccSystem:
    """Return a system that transmits with `codec`, and runs the task model on the decoded images.

    Of `options`, only the device and the threads apply. The default `cbrs` are those of `config`,
    clamped to the codec's range.
    """
    manifest, task_manifest = codec.manifest, task_system.encoder.manifest
    if (
        task_manifest.output == TaskType.RECONSTRUCTION
        or manifest.output != TaskType.RECONSTRUCTION
        or manifest.bands != task_manifest.bands
    ):
        raise InputError(
            "`via` needs a task model to evaluate, and an image codec with the same bands, "
            f"not {task_manifest.label} ({task_manifest.bands} bands) "
            f"via {manifest.label} ({manifest.bands} bands)."
        )
    cbrs = cbrs or list(dict.fromkeys(clamp_cbr(cbr, manifest.cbr_range) for cbr in config.cbrs))
    pair = open_pair(codec, threads=options.threads, device=options.device)
    name = f"{manifest.label}, then {task_system.name}"
    return JsccSystem(name, pair, config, cbrs, (task_system.encoder, task_system.decoder))


def make_system_table(systems: Sequence[JsccSystem]) -> Table:
    """Return each system's execution configurations and mean times."""
    columns = [
        Column("system", "System"),
        Column("pair_id", "Pair id"),
        Column("encoder", "Encoder"),
        Column("decoder", "Decoder"),
        Column("encode_ms", "Encode ms", ".1f"),
        Column("decode_ms", "Decode ms", ".1f"),
    ]
    rows: list[dict[str, Any]] = [
        {
            "system": system.name,
            "model": system.encoder.manifest.label,
            "pair_id": system.encoder.manifest.pair_id,
            "encoder": str(system.encoder.route),
            "decoder": str(system.decoder.route),
            "encode_ms": system.evaluator.encode_time.mean_ms,
            "decode_ms": system.evaluator.decode_time.mean_ms,
        }
        for system in systems
    ]
    note = "Times are means over this run, warm-up included. For latency, use 'edgejscc bench'."
    return Table("Systems", columns, rows, [note])


def make_cost_summary(systems: Sequence[JsccSystem]) -> Table:
    """Return each system's parameters, FLOPs, latency and storage. Rows also have `system`."""
    columns = [
        Column("parameters", "Parameters", ","),
        Column("gflop", "GFLOP", ".4g"),
        Column("encode_ms", "Encode ms", ".1f"),
        Column("decode_ms", "Decode ms", ".1f"),
        Column("storage_mb", "Storage MB", ".2f"),
    ]
    note = (
        "Parameters, FLOPs and storage are those of the encoder and the decoder. FLOPs are the "
        "mean for these images, at 2 per MAC. Times are medians over this run."
    )
    return Table("Costs", columns, [system.get_costs() for system in systems], [note])


def evaluate_systems(
    systems: Sequence[System],
    items: Sequence[DatasetItem],
    read_source: Callable[[Path], SourceImage],
    config: EvaluationConfig,
    render_thumbnail: Callable[[SourceImage, None], Thumbnail] | None = None,
) -> list[Gallery]:
    """Update every system with every item. One image is in memory at a time.

    Returns:
        The galleries of the first and the middle image, or none without `render_thumbnail`.
    """
    # Reading every file first reports an invalid one before the long run starts.
    for index in range(1, len(items)):
        logger.info("Checking image %d of %d", index + 1, len(items))
        read_source(items[index].path)
    galleries = []
    for index, (path, ground_truth) in enumerate(items):
        logger.info("Image %d of %d: %s", index + 1, len(items), path.name)
        sample = Sample(read_source(path), ground_truth, path.name)
        has_gallery = render_thumbnail is not None and index in (0, len(items) // 2)
        gallery_points = _select_gallery_points(systems, config) if has_gallery else []
        try:
            for system in systems:
                system.update(sample, index, gallery_points)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        if render_thumbnail and has_gallery:
            rows = _collect_thumbnails(systems, index, render_thumbnail(sample.source, None))
            galleries.append(Gallery(f"Images of {path.name}", rows))
    return galleries


def _select_gallery_points(
    systems: Sequence[System], config: EvaluationConfig
) -> list[OperatingPoint]:
    """Return, at each system's first CBR, the highest SNR and the lowest, also mismatched."""
    min_db, max_db = min(config.snrs_db), max(config.snrs_db)
    mismatched = [(min_db, assumed_db) for assumed_db in config.assumed_snrs_db[:1]]
    cbrs = {system.measurements[0].point.cbr for system in systems}
    snr_pairs = [(max_db, None), (min_db, None), *mismatched]
    return [OperatingPoint(cbr, *snr_pair) for snr_pair in snr_pairs for cbr in cbrs]


def _collect_thumbnails(
    systems: Sequence[System], sample_index: int, original: Thumbnail
) -> dict[str, list[tuple[str, Thumbnail]]]:
    rows: dict[str, list[tuple[str, Thumbnail]]] = {}
    for measurement in (measurement for system in systems for measurement in system.measurements):
        if thumbnail := measurement.thumbnails.get(sample_index):
            point = measurement.point
            title = f"SNR {point.snr_db:g} dB"
            if point.assumed_snr_db is not None:
                title += f", where the transmitter assumed {point.assumed_snr_db:g} dB"
            label = f"{measurement.system_name}, CBR {point.cbr}"
            rows.setdefault(title, [("Original", original)]).append((label, thumbnail))
    return rows
