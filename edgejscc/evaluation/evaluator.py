"""The encode, channel, decode and score loop."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

import numpy as np

from edgejscc.enums import Component
from edgejscc.errors import InputError
from edgejscc.imaging.band_mapping import MAPPING_KEY
from edgejscc.imaging.masks import MASK_KEY
from edgejscc.imaging.rasters import SourceImage
from edgejscc.link.channels import Channel
from edgejscc.link.frame import Frame, FrameLostError, Header, ReceivedFrame
from edgejscc.link.simulate import simulate_reception
from edgejscc.link.transceiver import count_mask_symbols
from edgejscc.runtime.decoder import Decoder
from edgejscc.runtime.encoder import Encoder
from edgejscc.tasks.base import Metric, OperatingPoint, Sample, Scores
from edgejscc.tasks.result import DecodeResult

ItemT = TypeVar("ItemT")
_MAX_DURATION_COUNT = 10_000


class PointResult(NamedTuple):
    """The last trial of one sample at `points[point_index]`.

    `symbol_count` includes pilots and the validity mask. `prediction` is None for a lost frame.
    """

    point_index: int
    header: Header
    symbol_count: int
    prediction: Any


class Stopwatch:
    """Accumulates the duration of the blocks that `measure` wraps."""

    def __init__(self) -> None:
        self.total_seconds, self.count = 0.0, 0
        self._durations_s: deque[float] = deque(maxlen=_MAX_DURATION_COUNT)

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Time the block, also if it raises."""
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self._durations_s.append(time.perf_counter() - start_time)
            self.total_seconds += self._durations_s[-1]
            self.count += 1

    @property
    def mean_ms(self) -> float:
        return 1000 * self.total_seconds / self.count

    @property
    def median_ms(self) -> float:
        """The median of the most recent durations. Of two, it is the shorter one."""
        return 1000 * statistics.median_low(self._durations_s)


class Evaluator:
    """Scores an encoder and a decoder at each operating point, one sample at a time.

    Args:
        encoder: Runs once per sample for each distinct SNR and CBR that affects its output.
        decoder: Runs once per sample, point and trial.
        points: The operating points, in the order of `metrics` and of `compute`.
        create_metric: Returns an empty metric. There is one for each point and trial.
        trial_count: The number of noise realizations for each sample and point.
        channel: The default is AWGN.
        link: Whether to use the link layer. By default, every channel but AWGN does.
        blind_decoder: Whether the decoder gets a point's assumed SNR instead of the channel's.
        use_prefix_code: Encode at the highest CBR only, and derive the lower ones by truncation.
            This is valid only if `Task.has_prefix_code`.
        get_prediction: Converts a decode result to what the metric scores.
    """

    def __init__(
        self,
        encoder: Encoder,
        decoder: Decoder,
        points: Sequence[OperatingPoint],
        create_metric: Callable[[], Metric[Any]],
        *,
        trial_count: int = 1,
        channel: Channel | None = None,
        link: bool | None = None,
        blind_decoder: bool = False,
        use_prefix_code: bool = False,
        get_prediction: Callable[[DecodeResult[Any]], Any] = lambda result: result.value,
    ) -> None:
        self._encoder, self._decoder, self._points = encoder, decoder, points
        self._channel, self._link, self._blind_decoder = channel or Channel(), link, blind_decoder
        self._use_prefix_code, self._get_prediction = use_prefix_code, get_prediction
        self.metrics = [[create_metric() for _ in range(trial_count)] for _ in points]
        self.encode_time, self.decode_time = Stopwatch(), Stopwatch()
        self.lost_frame_count = 0

    def update(
        self,
        sample: Sample,
        seeds: Sequence[int],
        on_point: Callable[[PointResult], None] = lambda _: None,
    ) -> None:
        """Transmit `sample` at every point, and add the predictions to the metrics.

        Args:
            sample: The source image and its ground truth.
            seeds: The channel's seed for each trial. Every point uses the same ones.
            on_point: Called after the last trial of each point.
        """
        for index, frame in self._iterate_frames(sample.source):
            point = self._points[index]
            for seed, metric in zip(seeds, self.metrics[index], strict=True):
                received, symbol_count = simulate_reception(
                    frame, self._channel, point.snr_db, seed, self._link
                )
                if self._blind_decoder and point.assumed_snr_db is not None:
                    received = received.with_snr(point.assumed_snr_db)
                prediction = self._predict(received)
                metric.update(sample, prediction)
            symbol_count += count_mask_symbols(frame.header, received.layout)
            on_point(PointResult(index, frame.header, symbol_count, prediction))

    def compute(self) -> list[list[Scores]]:
        """Return the scores of the samples so far, indexed by point and then by trial."""
        return [[metric.compute() for metric in trials] for trials in self.metrics]

    def _iterate_frames(self, source: SourceImage) -> Iterator[tuple[int, Frame]]:
        """Yield each point's index and frame. Points with equal encoder inputs share a frame."""
        manifest = self._encoder.manifest
        has_snr_input = "snr_db" in manifest.get_input_names(Component.ENCODER)
        indices_by_inputs: dict[tuple[float, Fraction], list[int]] = {}
        for index, point in enumerate(self._points):
            snr_db = manifest.clamp_snr(point.transmitter_snr_db) if has_snr_input else 0.0
            cbr = Fraction(manifest.cbr_range[1]) if self._use_prefix_code else point.cbr
            indices_by_inputs.setdefault((snr_db, cbr), []).append(index)
        metadata = {
            key: value for key, value in source.metadata.items() if key in (MASK_KEY, MAPPING_KEY)
        }
        for (snr_db, cbr), indices in indices_by_inputs.items():
            budget = None if manifest.model_info.selects_own_rate else cbr
            with self.encode_time.measure():
                frame = self._encoder.encode(
                    source.pixels, snr_db, budget, source.white_level, metadata, warn=False
                )
            for index in indices:
                point_cbr = self._points[index].cbr
                yield index, frame if point_cbr == cbr else truncate_frame(frame, point_cbr)

    def _predict(self, received: ReceivedFrame) -> Any:
        with self.decode_time.measure():
            try:
                result = self._decoder.decode_received(received)
            except FrameLostError:
                self.lost_frame_count += 1
                return None
            return self._get_prediction(result)


def truncate_frame(frame: Frame, cbr: Fraction) -> Frame:
    """Return the prefix of a single-tile frame that fits `cbr`, normalized to a power of 1."""
    header = dataclasses.replace(frame.header, cbr=cbr)
    symbols = frame.symbols[: header.symbol_count]
    energy = np.vdot(symbols, symbols).real + 1e-12
    return Frame(header, symbols * (len(symbols) / energy) ** 0.5)


def subsample_evenly(items: Sequence[ItemT], max_count: int | None) -> Sequence[ItemT]:
    """Return at most `max_count` evenly spaced items, so that a sorted list keeps its classes."""
    if max_count is None or max_count >= len(items):
        return items
    if max_count < 1:
        raise InputError(f"`limit` must be at least 1, not {max_count}.")
    return [items[index * len(items) // max_count] for index in range(max_count)]
