"""Bundles and images that many tests share."""

import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from filelock import FileLock
from hypothesis import settings

from edgejscc import Decoder, Encoder
from edgejscc.cli import main
from edgejscc.imaging.io import write_image
from edgejscc.imaging.patterns import load_sample_photo

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# On tensors this small, PyTorch's threads add only synchronization overhead.
os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Give each worker its own EDGEJSCC_CACHE, so that no test uses the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEJSCC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip(f"needs the public data sets in {SHARED_DATA}")
    return SHARED_DATA


@pytest.fixture(scope="session")
def traced():
    """`traced(name)` is a shipped model and its trace, which is most of an export's time.

    Exports of the shipped models reuse it from here on.
    """
    from edgejscc import models
    from edgejscc.export.trace import trace_model

    @functools.cache
    def get_traced_model(name):
        model = models.load(name)
        return model, trace_model(model)

    def trace_or_reuse(model):
        is_shipped = model.provenance.source == "shipped"
        return get_traced_model(model.name)[1] if is_shipped else trace_model(model)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("edgejscc.workflows.export.trace_model", trace_or_reuse)
        yield get_traced_model


@pytest.fixture(scope="session")
def get_cached_bundle(tmp_path_factory, traced):
    """`get_cached_bundle(name, make)` calls `make(path)` once. Treat the bundle as read-only.

    All xdist workers share the bundles. Set EDGEJSCC_TEST_BUNDLES to a directory to share them
    between pytest processes too. `make` holds a file lock and writes to a temporary directory that
    is renamed on success, so a failed export publishes nothing.
    """
    run_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_directory = run_directory.parent
    root = Path(os.environ.get("EDGEJSCC_TEST_BUNDLES") or run_directory / "bundles").absolute()
    root.mkdir(parents=True, exist_ok=True)

    def get_bundle(name, make):
        path = root / name
        with FileLock(root / f".{name}.lock"):
            if not path.exists():
                with tempfile.TemporaryDirectory(prefix=f".{name}-", dir=root) as staging_directory:
                    make(Path(staging_directory, name))
                    Path(staging_directory, name).rename(path)
        return path

    return get_bundle


@pytest.fixture(scope="session")
def edge_bundle(get_cached_bundle):
    """The shipped `starjscc-edge` in FP32 ONNX."""

    def make_bundle(path):
        from edgejscc.workflows.export import export

        export("starjscc-edge", path)

    return get_cached_bundle("edge", make_bundle)


@pytest.fixture(scope="session")
def edge_int8(edge_bundle, get_cached_bundle):
    """`edge_bundle` with its shipped INT8 quantization config added."""

    def make_bundle(path):
        from edgejscc.workflows.export import ExportOptions, export

        export("starjscc-edge", shutil.copytree(edge_bundle, path), ExportOptions(precision="int8"))

    return get_cached_bundle("edge-int8", make_bundle)


@pytest.fixture(scope="module")
def encoder(edge_bundle):
    return Encoder(edge_bundle, "onnxruntime", "fp32", threads=1)


@pytest.fixture(scope="module")
def decoder(edge_bundle):
    return Decoder(edge_bundle, "onnxruntime", "fp32", threads=1)


@pytest.fixture
def edge_copy(edge_bundle, tmp_path):
    """A copy of `edge_bundle` that a test may change."""
    return Path(shutil.copytree(edge_bundle, tmp_path / "bundle"))


@pytest.fixture(scope="session")
def photo():
    image = load_sample_photo("astronaut")[40:232, 120:376].copy()
    image.flags.writeable = False
    return image


@pytest.fixture
def photo_file(photo, tmp_path):
    write_image(tmp_path / "photo.png", photo)
    return tmp_path / "photo.png"


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs `edgejscc ARGUMENTS` in this process."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exited:
            main([str(argument) for argument in arguments])
        return Outcome(exited.value.code or 0, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def command():
    """The start of an argument list that runs `edgejscc` in a separate process."""
    return [sys.executable, "-m", "edgejscc"]


@pytest.fixture(scope="session")
def tiny_star():
    """The paper's architecture, small, with perturbed weights so that every input has an effect."""
    import torch

    from edgejscc import models

    torch.manual_seed(0)
    model = models.build("starjscc", widths=(16, 32, 96), depths=(1, 0, 1), expansion=1).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += torch.randn_like(parameter) * (0.02 if ".fuse." in name else 0.001)
    model.provenance.source = "checkpoint"
    return model


@pytest.fixture(scope="session")
def tiny_star_traced(tiny_star):
    from edgejscc.export.trace import trace_model

    return trace_model(tiny_star)


@pytest.fixture(scope="session")
def photo_directory(tmp_path_factory):
    """Twenty different crops of 128 x 128."""
    directory = tmp_path_factory.mktemp("photos")
    for name in ("astronaut", "coffee", "chelsea", "rocket"):
        for index in range(5):
            crop = load_sample_photo(name)[40 * index :, 70 * index :][:128, :128]
            write_image(directory / f"{name}{index}.png", crop)
    return directory
