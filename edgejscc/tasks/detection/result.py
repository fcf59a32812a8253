"""The value that a detector decodes to: horizontal or oriented boxes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError
from edgejscc.imaging.regions import Region, regions_to_json
from edgejscc.link.frame import Header
from edgejscc.tasks.detection import geometry
from edgejscc.tasks.detection.boxes import MIN_SCORE, Boxes
from edgejscc.tasks.detection.geometry import Floats, Indices
from edgejscc.tasks.geojson import make_feature_collection

CONFIDENCE_THRESHOLD = 0.5
LOST_LABEL = "not received"
COLORS = ("#ffd400", "#00e5ff", "#ff4fa3", "#7dff3c", "#ff8a1f", "#b794ff", "#ff4040", "#ffffff")


def validate_score_threshold(score_threshold: float) -> None:
    """Raise `InputError` unless `score_threshold` is in `MIN_SCORE`..1."""
    if not MIN_SCORE <= score_threshold <= 1:
        raise InputError(f"`score_threshold` must be {MIN_SCORE} to 1, not {score_threshold:g}.")


@dataclass(frozen=True, eq=False)
class Detections:
    """The N detected objects of an image, by descending score.

    Attributes:
        classes: The model's class names.
        oriented: Whether the boxes may be rotated.
        candidates: The boxes that score at least `boxes.MIN_SCORE`.
        lost_regions: The rectangles for which no tile was received. Their objects are unknown.
        score_threshold: The lowest score of a `sure` object.
    """

    classes: tuple[str, ...]
    oriented: bool
    candidates: Boxes
    lost_regions: tuple[Region, ...] = ()
    score_threshold: float = CONFIDENCE_THRESHOLD

    def with_score_threshold(self, score_threshold: float) -> Detections:
        """Return only the objects that score at least `score_threshold`, all of them `sure`."""
        validate_score_threshold(score_threshold)
        candidates = self.candidates.select(self.scores >= score_threshold)
        return replace(self, candidates=candidates, score_threshold=score_threshold)

    @property
    def boxes(self) -> Floats:
        """N x (left, top, right, bottom), or N x (cx, cy, w, h, angle) if `oriented`."""
        convert = geometry.corners_to_rectangles if self.oriented else geometry.corners_to_xyxy
        return convert(self.corners)

    @property
    def corners(self) -> Floats:
        """N x 4 x (x, y), in pixels."""
        return self.candidates.corners

    @property
    def label_indices(self) -> Indices:
        """Each object's index in `classes`."""
        return self.candidates.labels

    @property
    def scores(self) -> Floats:
        return self.candidates.scores

    @property
    def labels(self) -> list[str]:
        """Each object's class name."""
        return [self.classes[index] for index in self.label_indices]

    @property
    def sure(self) -> Boxes:
        """The boxes that score at least `score_threshold`."""
        return self.candidates.select(self.scores >= self.score_threshold)

    def _describe_objects(self, boxes: Boxes) -> list[dict[str, Any]]:
        pairs = zip(boxes.labels, boxes.scores.round(4).tolist(), strict=True)
        return [{"label": self.classes[label], "score": score} for label, score in pairs]

    def to_json(self) -> dict[str, Any]:
        """Return every candidate as `objects`, and `lost_regions` if there are any."""
        shapes = {"box": geometry.corners_to_xyxy(self.corners).round(2).tolist()}
        if self.oriented:
            shapes["corners"] = self.corners.round(2).tolist()
            shapes["rectangle"] = self.boxes.round(3).tolist()
        objects = [
            fields | {key: values[index] for key, values in shapes.items()}
            for index, fields in enumerate(self._describe_objects(self.candidates))
        ]
        loss = {"lost_regions": regions_to_json(self.lost_regions)} if self.lost_regions else {}
        return {"objects": objects} | loss

    def summary(self) -> str:
        """Return the number of `sure` objects of each class, on one line."""
        counts = Counter(self.classes[label] for label in self.sure.labels).most_common()
        text = ", ".join(f"{name}: {count}" for name, count in counts) or "no objects"
        return f"{text} in the received part" if self.lost_regions else text

    def to_geojson(self, header: Header) -> dict[str, Any]:
        """Return a polygon for each `sure` object and each lost region."""
        lost = geometry.xyxy_to_corners(np.array(self.lost_regions, np.float64).reshape(-1, 4))
        properties = self._describe_objects(self.sure)
        properties += [{"label": LOST_LABEL, "lost": True} for _ in lost]
        corners = np.concatenate([self.sure.corners, lost])
        return make_feature_collection(header, corners, properties)

    def draw(self, image: NDArray[Any]) -> NDArray[Any]:
        """Return H x W x 3 uint8 `image` with the `sure` objects and the lost regions drawn."""
        from PIL import Image, ImageDraw  # slow to import, because of its font support

        canvas = Image.fromarray(image)
        drawing = ImageDraw.Draw(canvas)
        for left, top, right, bottom in self.lost_regions:
            drawing.rectangle((left, top, right - 1, bottom - 1), "gray")
            drawing.text((left + 2, top + 2), LOST_LABEL, "white")
        for corners, score, label in zip(*self.sure, strict=True):
            color = COLORS[label % len(COLORS)]
            drawing.line((corners[[0, 1, 2, 3, 0]] - 0.5).ravel().tolist(), color, 2)
            name = self.classes[label] if len(self.classes) > 1 else ""
            left, top = corners.min(axis=0)
            position, text = (max(left, 0), max(top - 13, 0)), f"{name} {score:.2f}".strip()
            drawing.text(position, text, color, stroke_width=1, stroke_fill="black")
        return np.asarray(canvas)
