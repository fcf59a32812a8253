"""Test doubles for boards. `.ci/setup/boards.sh` unpacks the real tools under build/boards."""

import shutil
import sys
from pathlib import Path

import pytest

from edgejscc.runtime import engines
from edgejscc.runtime.backends import tensorrt

from .cuda_double import CudaDouble
from .tensorrt_double import VERSIONS, make_tensorrt_double

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def tool():
    def find(name):
        path = CHECKOUT / "build" / "boards" / name
        if not path.exists():
            pytest.skip(f"needs build/boards/{name}: run 'bash .ci/setup/boards.sh'")
        return path

    return find


@pytest.fixture(scope="session")
def board_bundle(get_cached_bundle, edge_bundle):
    """`starjscc-edge` as onnx-fp32, tensorrt-fp16 and tflite-fp32."""

    def make(path):
        from edgejscc.workflows import export

        staged_bundle = shutil.copytree(
            edge_bundle, path.with_suffix(".staging"), dirs_exist_ok=True
        )
        export.export("starjscc-edge", staged_bundle, export.ExportOptions("tensorrt", "fp16"))
        export.export("starjscc-edge", staged_bundle, export.ExportOptions("tflite", tile=(64, 96)))
        staged_bundle.rename(path)

    return get_cached_bundle("boards", make)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEJSCC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", CudaDouble())
    return sys.modules["cuda.bindings.runtime"]


@pytest.fixture
def install_tensorrt(cuda, monkeypatch):
    """`install_tensorrt(version)` installs a double, and returns its state."""

    def install(version=VERSIONS[1]):
        module = make_tensorrt_double(version, cuda)
        monkeypatch.setitem(sys.modules, "tensorrt", None)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        tensorrt.get_tensorrt_logger.cache_clear()
        return module._state

    # The double computes on the CPU, so engines are tuned and timed for a small tile.
    monkeypatch.setattr(engines, "DEFAULT_IMAGE_SIZE", (32, 48))
    monkeypatch.setattr(engines, "TIMING_SECONDS", 0)
    yield install
    tensorrt.get_tensorrt_logger.cache_clear()
