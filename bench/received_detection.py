"""How many of an ONNX detector's objects remain in the images that a codec transmits.

    python bench/received_detection.py yolov8n.onnx IMAGES bundles/starjscc bundles/starjscc-edge

The detector has the interface of a YOLOv8 export without NMS. Its input is 1 x 3 x H x W, RGB in
0..1. Its output is 1 x (4 + classes) x N: each box's center, width and height in pixels, then its
class scores. The reference objects are the detector's own on the original images.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from result_files import format_markdown, write_result

from edgejscc import Decoder, EdgeJsccError, Encoder, FrameLostError, InputError
from edgejscc.imaging.io import find_images, read_image
from edgejscc.imaging.pixels import resize_image, to_planar
from edgejscc.link.channels import parse_channel
from edgejscc.link.simulate import simulate_reception
from edgejscc.tables import Column, Table
from edgejscc.tasks.detection.boxes import Boxes
from edgejscc.tasks.detection.dataset import GroundTruthBoxes
from edgejscc.tasks.detection.metric import DetectionMatcher

# YOLOv8's input size, for a graph with dynamic shapes, and the value that it pads with.
DEFAULT_INPUT_SIZE, PADDING_VALUE = 640, 114
COLUMNS = (
    Column("model", "Model"),
    Column("snr_db", "SNR (dB)", "g"),
    Column("reference_count", "Objects in the originals"),
    Column("detected_count", "Objects in the received images"),
    Column("ap50", "AP50", ".1f"),
)


class OnnxDetector:
    """Runs the detector in `path`. For another output layout, change `detect_objects`."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"The detector {path} does not exist.")
        self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self._input = self._session.get_inputs()[0]
        self._size = [
            n if isinstance(n, int) else DEFAULT_INPUT_SIZE for n in self._input.shape[2:]
        ]
        shape = self._run_graph(np.zeros((*self._size, 3), np.uint8)).shape
        if len(shape) != 3 or not 4 < shape[1] < shape[2]:
            raise InputError(
                f"The output of {path} has the shape {list(shape)}, not 1 x (4 + classes) x N."
            )
        self.class_count: int = shape[1] - 4

    def _run_graph(self, image: NDArray[np.uint8]) -> NDArray[np.float32]:
        return np.asarray(self._session.run(None, {self._input.name: to_planar(image)})[0])

    def detect_objects(self, image: NDArray[np.uint8]) -> Boxes:
        """Return the boxes in the H x W x 3 `image`, in its pixels, after NMS."""
        height, width, _ = image.shape
        scale = min(self._size[0] / height, self._size[1] / width)
        resized = resize_image(image, max(1, round(height * scale)), max(1, round(width * scale)))
        padded = np.full((*self._size, 3), PADDING_VALUE, np.uint8)
        padded[: resized.shape[0], : resized.shape[1]] = resized
        rows = self._run_graph(padded)[0].T
        boxes = np.column_stack([rows[:, :4] / scale, np.ones(len(rows)), np.zeros(len(rows))])
        return Boxes.from_outputs(boxes, rows[:, 4:]).filter_and_suppress(height, width, False)


def find_reference_objects(boxes: Boxes, min_score: float) -> GroundTruthBoxes:
    """Return the `boxes` that score at least `min_score`, as ground truth."""
    boxes = boxes.select(boxes.scores >= min_score)
    flags = np.zeros(len(boxes.labels), bool)
    return GroundTruthBoxes(boxes.corners, boxes.labels, flags, flags)


def compare_detections(arguments: argparse.Namespace) -> Table:
    """Return one row for each bundle and SNR."""
    detector, channel = OnnxDetector(arguments.detector), parse_channel(arguments.channel)
    paths, min_score = find_images(arguments.images), arguments.min_score
    references = [
        find_reference_objects(detector.detect_objects(read_image(path)), min_score)
        for path in paths
    ]
    if not (reference_count := sum(len(objects.labels) for objects in references)):
        raise InputError(f"No object in {arguments.images} scores --min-score {min_score:g}.")
    no_boxes = Boxes(np.zeros((0, 4, 2)), np.zeros(0), np.zeros(0, np.intp))
    rows: list[dict[str, Any]] = []
    for bundle in arguments.bundles:
        encoder, decoder = Encoder(bundle), Decoder(bundle)
        for snr_db in arguments.snr:
            matcher, detected_count = DetectionMatcher(detector.class_count), 0
            for seed, (path, objects) in enumerate(zip(paths, references, strict=True)):
                frame = encoder.encode(read_image(path), snr_db, arguments.cbr)
                try:
                    received, _ = simulate_reception(frame, channel, snr_db, seed)
                    boxes = detector.detect_objects(decoder.decode_received(received).value)
                except FrameLostError:
                    boxes = no_boxes
                matcher.add(boxes, objects)
                detected_count += int((boxes.scores >= min_score).sum())
            rows.append(
                {
                    "model": encoder.manifest.model,
                    "snr_db": snr_db,
                    "reference_count": reference_count,
                    "detected_count": detected_count,
                    "ap50": matcher.compute_mean_precision(),
                }
            )
    note = (
        f"{len(paths)} images at CBR {arguments.cbr} over {channel}. AP50 is against the objects "
        f"that {arguments.detector.name} scores at least {min_score:g} in the originals."
    )
    return Table("Detection on received images", COLUMNS, rows, [note])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("detector", type=Path, help="an ONNX file")
    parser.add_argument("images", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+", help="bundles of image codecs")
    parser.add_argument("--snr", type=float, nargs="+", default=[6.0])
    parser.add_argument("--cbr", default="1/12")
    parser.add_argument("--channel", default="awgn")
    parser.add_argument("--min-score", type=float, default=0.25)
    parser.add_argument("-o", "--output", type=Path, help="the result file")
    arguments = parser.parse_args()
    try:
        table = compare_detections(arguments)
    except EdgeJsccError as error:
        parser.error(str(error))
    print(format_markdown(table))
    if arguments.output:
        write_result(arguments.output, table)


if __name__ == "__main__":
    main()
