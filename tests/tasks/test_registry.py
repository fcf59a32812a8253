"""The task registry, and a new task that needs no change outside its class."""

import json
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

from edgejscc.enums import TaskType
from edgejscc.imaging.io import find_images, write_image
from edgejscc.tables import Column
from edgejscc.tasks.base import DatasetItem, Metric, Sample, Task, Thumbnail
from edgejscc.tasks.registry import get_task_class
from edgejscc.tasks.result import DecodeResult
from edgejscc.training.objective import Objective

BACKEND_OPTIONS = ["--backend", "onnxruntime", "--precision", "fp32", "--threads", 1]


class Brightness(NamedTuple):
    mean: float


class BrightnessMetric(Metric):
    def __init__(self):
        self.errors = []

    def update(self, sample, prediction):
        self.errors.append(abs(prediction.mean - sample.source.pixels.mean()))

    def compute(self):
        return {"negative_error": -float(np.mean(self.errors))}


class BrightnessTask(Task):
    """Reduces an image codec's output to its mean sample value."""

    preserves_shape = True
    metric_columns = (Column("negative_error", "Negative error", ".2f"),)
    default_snrs_db = (-5.0, 20.0)

    def assemble(self, header, tiles):
        ((_, outputs),) = tiles
        scale = 1 if outputs["image"].dtype == np.uint8 else 255
        return DecodeResult(Brightness(scale * float(outputs["image"].mean())), header)

    def get_default_suffix(self, header):
        return ".txt"

    def validate_suffix(self, suffix, has_source=False):
        assert suffix == ".txt"

    def write_result(self, path, result, source=None):
        path.write_text(str(result.value.mean))
        return []

    def describe_result(self, value, source):
        return {"summary": f"brightness {value.mean:.0f}"}

    def list_dataset(self, data):
        return [DatasetItem(path) for path in find_images(data)], []

    def create_metric(self):
        return BrightnessMetric()

    def render_thumbnail(self, source, value):
        return Thumbnail(source.pixels, "")

    def load_calibration_samples(self, files, size):
        return [Sample.from_pixels(np.zeros((*size, 3), np.uint8))]

    def create_gate_metric(self, samples):
        return BrightnessMetric()

    @staticmethod
    def get_objective_class():
        return Objective


@pytest.fixture
def image_path(monkeypatch, photo, tmp_path):
    """A 32 x 48 image, with `BrightnessTask` registered for the image codecs."""
    monkeypatch.setattr("edgejscc.tasks.registry.get_task_class", lambda task_type: BrightnessTask)
    write_image(tmp_path / "data/a.png", photo[:32, :48])
    return tmp_path / "data/a.png"


@pytest.mark.parametrize("task_type", TaskType)
def test_registry_has_task_and_objective_for_each_type(task_type):
    assert get_task_class(task_type).task_type is task_type
    assert issubclass(get_task_class(task_type).get_objective_class(), Objective)


def test_registered_task_decodes_to_its_file_format(cli, edge_bundle, image_path, photo, tmp_path):
    assert cli("encode", edge_bundle, image_path, "-o", tmp_path / "x", *BACKEND_OPTIONS).code == 0
    recording, output = tmp_path / "x.sigmf-meta", tmp_path / "decoded"
    outcome = cli("decode", edge_bundle, recording, "-o", output, *BACKEND_OPTIONS)
    assert outcome.code == 0, outcome.err
    brightness = float(output.with_suffix(".txt").read_text())
    assert brightness == pytest.approx(photo[:32, :48].mean(), abs=3)


def test_registered_task_evaluates_with_its_metric(cli, edge_bundle, image_path, tmp_path):
    report_path = tmp_path / "report.json"
    outcome = cli("eval", edge_bundle, image_path.parent, "--json", report_path, *BACKEND_OPTIONS)
    assert outcome.code == 0, outcome.err
    low_snr, high_snr = json.loads(report_path.read_text())["rows"]
    assert (low_snr["snr_db"], high_snr["snr_db"]) == BrightnessTask.default_snrs_db
    assert -3 < high_snr["negative_error"] < 0


def test_decoder_imports_no_unused_task():
    code = "import sys; from edgejscc import Decoder; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "edgejscc.tasks.registry" in module_names
    assert not {"edgejscc.tasks.detection", "edgejscc.tasks.classification"} & set(module_names)
