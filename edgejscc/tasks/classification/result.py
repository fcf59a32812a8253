"""The value that a classifier decodes to: class probabilities."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.imaging.regions import Region, regions_to_json
from edgejscc.link.frame import Header
from edgejscc.rate import ceil_divide
from edgejscc.tasks.geojson import make_feature_collection

MIN_DRAWING_SIZE = 256


@dataclass(frozen=True, eq=False)
class Classification:
    """The probability of each of `classes` in `scores`. `index` and `label` give the highest."""

    classes: tuple[str, ...]
    scores: NDArray[np.float32]
    lost_regions: tuple[Region, ...] = ()

    @property
    def index(self) -> int:
        return int(self.scores.argmax())

    @property
    def label(self) -> str:
        return self.classes[self.index]

    def to_json(self) -> dict[str, Any]:
        """Return `label`, `scores` by class name, and `lost_regions` if there are any."""
        scores = (round(score, 6) for score in self.scores.tolist())
        content = {"label": self.label, "scores": dict(zip(self.classes, scores, strict=True))}
        loss = {"lost_regions": regions_to_json(self.lost_regions)} if self.lost_regions else {}
        return content | loss

    def summary(self) -> str:
        """Return the label and its probability."""
        return f"{self.label} ({self.scores[self.index]:.0%})"

    def to_geojson(self, header: Header) -> dict[str, Any]:
        """Return the image's footprint as one polygon, with `to_json` as its properties."""
        height, width, _ = header.shape
        footprint = [(0, 0), (width, 0), (width, height), (0, height)]
        return make_feature_collection(header, footprint, [self.to_json()])

    def draw(self, image: NDArray[Any]) -> NDArray[Any]:
        """Return H x W x 3 uint8 `image` with the summary, upscaled if the text would not fit."""
        from PIL import Image, ImageDraw  # slow to import, because of its font support

        factor = ceil_divide(MIN_DRAWING_SIZE, max(image.shape[:2]))
        canvas = Image.fromarray(image.repeat(factor, axis=0).repeat(factor, axis=1))
        font_size = max(canvas.size) // 16
        ImageDraw.Draw(canvas).text(
            (font_size // 3, font_size // 3),
            self.summary(),
            "white",
            font_size=font_size,
            stroke_width=font_size // 8,
            stroke_fill="black",
        )
        return np.asarray(canvas)
