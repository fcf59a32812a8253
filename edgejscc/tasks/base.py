"""The `Task` and `Metric` base classes, and the values that they exchange with other packages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.bundle import Manifest
from edgejscc.enums import TaskType
from edgejscc.imaging.pixels import to_8_bits
from edgejscc.imaging.rasters import Scene, SourceImage, open_scene
from edgejscc.imaging.tiling import Tile
from edgejscc.link.frame import Header
from edgejscc.tables import Column, Table
from edgejscc.tasks.result import DecodeResult, ValueT, WrittenResult

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from edgejscc.training.objective import Objective

Arrays = Mapping[str, NDArray[Any]]
Scores = dict[str, float | None]
# The decoder graph's outputs for each received tile, in row order. The iterable may be lazy.
TileOutputs = Iterable[tuple[Tile, Arrays]]


class OperatingPoint(NamedTuple):
    """A rate and a channel SNR. The transmitter uses `assumed_snr_db` instead, if it is set."""

    cbr: Fraction
    snr_db: float
    assumed_snr_db: float | None = None

    @property
    def transmitter_snr_db(self) -> float:
        return self.snr_db if self.assumed_snr_db is None else self.assumed_snr_db


class DatasetItem(NamedTuple):
    """An image file and its ground truth, whose type depends on the task."""

    path: Path
    ground_truth: Any = None


class Sample(NamedTuple):
    """An image in memory and its ground truth. `name` identifies it in reports."""

    source: SourceImage
    ground_truth: Any = None
    name: str = ""

    @staticmethod
    def from_pixels(pixels: NDArray[Any], ground_truth: Any = None) -> Sample:
        """Return a sample of H x W x C uint8 `pixels`, with no mask or metadata."""
        return Sample(SourceImage(pixels, 255, {}, []), ground_truth)

    def pad_to(self, size: tuple[int, int] | None) -> Sample:
        """Mirror the bottom and right edges up to at least (H, W) `size`, unless it is None."""
        if size is None:
            return self
        height, width, _ = self.source.pixels.shape
        padding = [(0, max(0, size[0] - height)), (0, max(0, size[1] - width)), (0, 0)]
        pixels = np.pad(self.source.pixels, padding, "symmetric")
        return self._replace(source=self.source._replace(pixels=pixels))


class Thumbnail(NamedTuple):
    """An H x W x 3 uint8 image for the report's gallery."""

    pixels: NDArray[np.uint8]
    caption: str


class Heatmap(NamedTuple):
    """A square matrix of `values[row][column]` in [0, 1]. `labels` name both axes."""

    title: str
    x_label: str
    y_label: str
    labels: Sequence[str]
    values: Sequence[Sequence[float]]


class Metric(ABC, Generic[ValueT]):
    """Accumulates the scores of one operating point and noise realization. It stores no pixels."""

    @abstractmethod
    def update(self, sample: Sample, prediction: ValueT | None) -> None:
        """Score the decoded value of `sample`. None is a lost frame, and scores as a failure."""

    @abstractmethod
    def compute(self) -> Scores:
        """Return the scores, with the headline first. Higher is better, and None is undefined."""


# The metrics of each noise realization, by system name and operating point.
MetricsByPoint = Mapping[tuple[str, OperatingPoint], Sequence[Metric[ValueT]]]


class Task(ABC, Generic[ValueT]):
    """Everything that depends on what a model decodes to, which is a `ValueT`.

    Attributes:
        task_type: The case in `tasks.registry.get_task_class`, and the manifest's `output`.
        preserves_shape: Whether a frame has the shape and bit depth of its source, so that a
            decoder can be compiled before the frame exists.
        int8_tolerance_factor: Multiplies the self-test's tolerance for INT8.
        metric_columns: The scores of `create_metric`, with the headline first.
        default_snrs_db: The SNRs of an evaluation that specifies none.
        default_cbrs: Likewise its rates. If empty, the bundle's default CBR applies.
        unit: The unit of the score of `create_gate_metric`.
        default_max_drop: The mean loss against FP32 that the accuracy gate accepts, in `unit`.
        max_gate_samples: The most images for the gate, and for the mixed-precision search.
        has_prefix_code: Whether the symbols at a lower CBR are a prefix of those at the highest,
            renormalized to a power of 1.
    """

    task_type: ClassVar[TaskType]
    preserves_shape: ClassVar[bool]
    int8_tolerance_factor: ClassVar[float] = 1
    metric_columns: ClassVar[tuple[Column, ...]]
    default_snrs_db: ClassVar[tuple[float, ...]]
    default_cbrs: ClassVar[tuple[Fraction, ...]] = ()
    unit: ClassVar[str]
    default_max_drop: ClassVar[float]
    max_gate_samples: ClassVar[int]
    has_prefix_code: ClassVar[bool] = False

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    # Runtime

    def prepare_input(self, scene: Scene) -> Scene:
        """Return `scene` as the encoder graph takes it, with the metadata of its frame."""
        return scene

    @abstractmethod
    def assemble(self, header: Header, tiles: TileOutputs) -> DecodeResult[ValueT]:
        """Combine the outputs of at least one received tile. Absent tiles become lost regions."""

    @staticmethod
    def compute_output_error(actual: Arrays, expected: Arrays) -> float:
        """Return the relative error between two sets of decoder outputs, for parity checks."""
        return max(compute_relative_error(actual[name], expected[name]) for name in expected)

    # Files and reports

    @abstractmethod
    def get_default_suffix(self, header: Header) -> str:
        """Return the suffix, such as ".png", of a format that holds the frame's entire result."""

    @abstractmethod
    def validate_suffix(self, suffix: str, has_source: bool = False) -> None:
        """Raise `InputError` unless `write_result` supports `suffix`, with or without a source."""

    @abstractmethod
    def write_result(
        self, path: Path, result: DecodeResult[ValueT], source: NDArray[Any] | None = None
    ) -> list[str]:
        """Write `result` in the format that the suffix of `path` selects.

        Args:
            path: The output file, whose suffix has passed `validate_suffix`.
            result: The decoded frame.
            source: The H x W x C uint8 source image, on which a prediction can be drawn.

        Returns:
            Notes on what the format cannot store.
        """

    def write_tiles(
        self,
        path: Path,
        header: Header,
        tiles: TileOutputs,
        source: NDArray[Any] | None = None,
        use_prefetch: bool = False,
    ) -> WrittenResult:
        """Validate the suffix of `path`, assemble `tiles` and write the result.

        Args:
            path: The output file.
            header: The frame's header.
            tiles: As for `assemble`.
            source: As for `write_result`.
            use_prefetch: Whether a task that streams its output may decode the next tile in a
                background thread.
        """
        self.validate_suffix(path.suffix, source is not None)
        result = self.assemble(header, tiles)
        notes = result.warnings + self.write_result(path, result, source)
        return WrittenResult(result.lost_regions, notes, self.summarize(result.value))

    def summarize(self, value: ValueT) -> str | None:
        """Return one line that describes `value`, or None if there is no textual form."""
        return None

    @abstractmethod
    def describe_result(self, value: ValueT, source: SourceImage) -> dict[str, Any]:
        """Return the JSON fields that a transmission's report has for `value`."""

    # Evaluation

    @abstractmethod
    def list_dataset(self, data: Path) -> tuple[list[DatasetItem], list[str]]:
        """Return the items of the data set `data` in a fixed order, and notes on skipped files."""

    def list_dataset_files(self, data: Path) -> list[Path]:
        """Return other files of the data set, such as labels, which no output may overwrite."""
        return []

    @abstractmethod
    def create_metric(self) -> Metric[ValueT]:
        """Return an empty metric with the scores of `metric_columns`."""

    @abstractmethod
    def render_thumbnail(self, source: SourceImage, value: ValueT | None) -> Thumbnail:
        """Render `value` for the report's gallery, or `source` alone if `value` is None."""

    def build_extras(self, metrics: MetricsByPoint[ValueT]) -> list[Table | Heatmap]:
        """Return additional tables and figures from the updated metrics of `create_metric`."""
        return []

    # Accuracy gate and calibration

    @abstractmethod
    def load_calibration_samples(
        self, files: Sequence[Path] | None, size: tuple[int, int]
    ) -> list[Sample]:
        """Return one uint8 sample of about (H, W) `size` for each of `files`.

        If `files` is None, the samples come from installed photographs. These measure an image
        codec, but for other tasks they only detect a broken graph.
        """

    def make_stress_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return variations of `samples` with extreme activations, which reveal INT8 clipping."""
        return []

    def has_labels(self, samples: Sequence[Sample]) -> bool:
        """Return False if the gate's score on `samples` is only the agreement with FP32."""
        return True

    def add_pseudo_labels(
        self, samples: Sequence[Sample], predict: Callable[[Sample], ValueT]
    ) -> list[Sample]:
        """Return the samples to score. `predict`, the FP32 model, replaces missing labels."""
        return list(samples)

    def get_gate_trial_count(self, samples: Sequence[Sample]) -> int:
        """Return the number of noise realizations over which the gate averages each sample."""
        return 1

    @abstractmethod
    def create_gate_metric(self, samples: Sequence[Sample]) -> Metric[ValueT]:
        """Return an empty metric with one score in `unit`, for the pseudo-labeled `samples`."""

    def _open_scene(self, path: Path) -> AbstractContextManager[Scene]:
        white_level = self.manifest.model_info.white_level
        return open_scene(path, self.manifest.bands, None, None, white_level)

    # Training

    @staticmethod
    @abstractmethod
    def get_objective_class() -> type[Objective]:
        """Import and return the task's training objective, which requires PyTorch."""


def compute_relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the L2 norm of the difference over that of `expected`; infinity if shapes differ."""
    if actual.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-12))


def convert_to_rgb(pixels: NDArray[Any], white_level: int) -> NDArray[np.uint8]:
    """Return H x W x 3 uint8 for display: the first three bands, or the first one as gray."""
    bands = [0, 1, 2] if pixels.shape[2] >= 3 else [0, 0, 0]
    return to_8_bits(pixels[..., bands], white_level)
