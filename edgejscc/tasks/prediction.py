"""The base class of the tasks that decode to a prediction, such as a label or boxes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError
from edgejscc.imaging.io import IMAGE_SUFFIXES, write_image
from edgejscc.imaging.masks import MASK_KEY, ValidityMask
from edgejscc.imaging.rasters import Scene, SourceImage
from edgejscc.imaging.regions import Region
from edgejscc.imaging.tiling import Tile
from edgejscc.link.frame import Header
from edgejscc.tables import write_json
from edgejscc.tasks.base import Arrays, Task, TileOutputs
from edgejscc.tasks.result import DecodeResult, LossTracker


class Prediction(Protocol):
    """The value that a task model decodes to."""

    def to_json(self) -> dict[str, Any]:
        """Return the content of a .json result file."""

    def to_geojson(self, header: Header) -> dict[str, Any]:
        """Return a GeoJSON feature collection. Raise `InputError` without georeferencing."""

    def summary(self) -> str:
        """Return one line for a report."""

    def draw(self, image: NDArray[Any]) -> NDArray[Any]:
        """Return a copy of the H x W x 3 uint8 `image` with the prediction drawn on it."""


PredictionT = TypeVar("PredictionT", bound=Prediction)


class PredictionTask(Task[PredictionT]):
    """A task whose model takes an 8-bit image and predicts named classes.

    Attributes:
        sends_mask: Whether `_build_prediction` needs the source's validity mask. The mask then
            counts in the rate.
    """

    sends_mask: ClassVar[bool] = False
    preserves_shape = False
    # The SNRs of the CAM paper.
    default_snrs_db = (-20.0, -13.0, -10.0, 0.0, 10.0, 13.0, 20.0)
    unit = "points"

    @property
    def class_names(self) -> tuple[str, ...]:
        if not (names := self.manifest.model_info.class_names):
            raise InputError("Invalid manifest: it names no classes. Export the bundle again.")
        return names

    def prepare_input(self, scene: Scene) -> Scene:
        """Read all of `scene` as uint8, at the size that the model takes."""
        metadata = scene.build_frame_metadata()
        if scene.is_composited and not self.sends_mask:
            # Interpolating the transparent pixels would erase a shape of one color.
            scene = replace(scene, read_mask=None)
        image = self._resize_input(scene.read_8_bits())
        mask = ValidityMask.from_metadata(scene.shape, metadata)
        if mask and not mask.read().any():
            raise InputError(f"Every pixel is masked, so {self.manifest.model} has no input.")
        if not self.sends_mask:
            metadata = {key: value for key, value in metadata.items() if key != MASK_KEY}
        if image.shape != scene.shape and metadata:
            metadata = metadata | {"source_shape": list(scene.shape[:2])}
        return Scene(image, metadata=metadata)

    def _resize_input(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return image

    def assemble(self, header: Header, tiles: TileOutputs) -> DecodeResult[PredictionT]:
        received_tiles, tracker = list(tiles), LossTracker(header, overlap=0)
        for tile, outputs in received_tiles:
            score_count = outputs["scores"].shape[-1]
            if score_count != len(self.class_names):
                raise InputError(
                    f"The manifest names {len(self.class_names)} classes, but the decoder returns "
                    f"{score_count} scores. Export the bundle again."
                )
            tracker.add((tile.rows.kept, tile.columns.kept))
        lost_regions = tracker.get_lost_regions()
        prediction = self._build_prediction(header, received_tiles, lost_regions)
        return DecodeResult(prediction, header, lost_regions)

    @abstractmethod
    def _build_prediction(
        self, header: Header, tiles: Sequence[tuple[Tile, Arrays]], lost_regions: tuple[Region, ...]
    ) -> PredictionT:
        """Combine the decoder's outputs for the received `tiles`."""

    def get_default_suffix(self, header: Header) -> str:
        return ".json"

    def validate_suffix(self, suffix: str, has_source: bool = False) -> None:
        is_drawing = has_source and suffix.lower() in IMAGE_SUFFIXES
        if suffix.lower() not in (".json", ".geojson") and not is_drawing:
            raise InputError(
                f"{self.manifest.model} decodes to {self.manifest.output}. Write them as .json or "
                ".geojson, or on the source image as .png."
            )

    def write_result(
        self, path: Path, result: DecodeResult[PredictionT], source: NDArray[Any] | None = None
    ) -> list[str]:
        self.validate_suffix(path.suffix, source is not None)
        if path.suffix.lower() == ".json":
            write_json(path, result.value.to_json())
        elif path.suffix.lower() == ".geojson":
            write_json(path, result.value.to_geojson(result.header))
        elif source is not None:
            rgb_bands = np.arange(3) % source.shape[2]
            write_image(path, result.value.draw(source[..., rgb_bands]))
        return []

    def summarize(self, value: PredictionT) -> str:
        return value.summary()

    def describe_result(self, value: PredictionT, source: SourceImage) -> dict[str, Any]:
        return {"summary": value.summary(), "result": value.to_json()}
