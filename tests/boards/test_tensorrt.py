"""Building, caching and running engines, against doubles that check order, shapes and sizes."""

import dataclasses
import gc
import shutil
import sys
from unittest.mock import Mock

import numpy as np
import onnx
import pytest

from edgejscc import Decoder, EdgeJsccError, Encoder, InputError
from edgejscc.bundle import Bundle
from edgejscc.bundle.pack import pack_component
from edgejscc.bundle.writer import InMemoryBundle, write_bundle
from edgejscc.errors import EdgeJsccWarning
from edgejscc.runtime import engines
from edgejscc.runtime.backends import tensorrt
from edgejscc.runtime.backends.cuda_buffers import Cuda, CudaPass, TensorSpec
from edgejscc.runtime.backends.tensorrt_builder import build_engine
from edgejscc.runtime.engines import build_engines, make_optimization_profiles, resolve_tile_sizes
from edgejscc.runtime.graph_inputs import make_graph_inputs
from edgejscc.tasks.base import compute_relative_error
from edgejscc.workflows.export import build_tensorrt_engines

from .tensorrt_double import RTX_VERSION, VERSIONS


@pytest.fixture(scope="module")
def onboard(board_bundle, tmp_path_factory):
    target = tmp_path_factory.mktemp("packs") / "onboard.pack"
    return pack_component(board_bundle, "onboard", target, "tensorrt", "fp16").path


def list_suffixes(cache):
    return sorted(path.suffix for path in cache.glob("*"))


@pytest.mark.parametrize("version", [*VERSIONS, RTX_VERSION])
def test_engines_build_and_match_onnxruntime(
    version, install_tensorrt, board_bundle, photo, cli, cache
):
    state = install_tensorrt(version)
    code, out, _ = cli("build", board_bundle)
    assert code == 0 and out.count("passed its self-test") == 2
    kernels = [".kernels"] * 2 if version == RTX_VERSION else []
    assert list_suffixes(cache) == [*[".engine"] * 2, *kernels, *[".latency"] * 2, ".timing"]
    assert set(state.kernels) == ({b"kernels"} if kernels else set())
    assert out.count("ms for 32x48:") == 2
    assert [config._timings for _, config in state.builds] == [b"", b"timed"]
    assert all("TF32" not in {flag.name for flag in config._flags} for _, config in state.builds)
    encoder, image = Encoder(board_bundle), photo[:40, :72]
    assert str(encoder.route) == "tensorrt fp16 on cuda"
    frame = encoder.encode(image)
    expected = Encoder(board_bundle, "onnxruntime", "fp32").encode(image)
    assert compute_relative_error(frame.symbols, expected.symbols) < 0.02
    decoded = Decoder(board_bundle, "tensorrt").decode(frame).astype(int)
    assert np.abs(decoded - Decoder(board_bundle, "onnxruntime", "fp32").decode(frame)).max() <= 2


def test_version_8_keeps_rate_mask_and_power_in_fp32(install_tensorrt, onboard):
    state = install_tensorrt("8.6.1")
    build_engines(onboard)
    ((network, config),) = state.builds
    assert {flag.name for flag in config._flags} == {"FP16", "OBEY_PRECISION_CONSTRAINTS"}

    def get_precisions(*operators):
        return {layer.precision for layer in network._layers if layer._node.op_type in operators}

    assert get_precisions("Less", "Floor", "ReduceSum", "Sqrt") == {np.float32}
    assert get_precisions("Conv") == {None, np.float32} and get_precisions("Shape") == {None}


def test_replay_reads_snr_and_cbr_without_allocating(install_tensorrt, cuda, onboard, photo):
    state = install_tensorrt()
    build_engines(onboard)
    encoder, image = Encoder(onboard), photo[:32, :48]
    points = [(0, "1/12"), (20, "1/12"), (0, "1/4")]
    fresh = [Encoder(onboard).encode(image, *point).symbols for point in points]
    gc.collect()
    for _ in range(2):
        encoder.encode(photo[32:64, :48])
    cuda.calls.clear()
    enqueues = state.enqueues
    replayed = [encoder.encode(image, *point).symbols for point in points]
    assert cuda.calls == ["cudaGraphLaunch", "cudaStreamSynchronize"] * 3
    assert state.enqueues == enqueues
    assert all(map(np.array_equal, fresh, replayed)) and not np.allclose(*replayed[:2])


def test_resizing_leaks_no_buffers(install_tensorrt, cuda, onboard, photo):
    install_tensorrt()
    build_engines(onboard, largest=(128, 128))
    encoder, resource_counts = Encoder(onboard), set()
    first = encoder.encode(photo[:16, :24]).symbols
    for height, width in (24, 16), (1, 1), (16, 24):
        frames = [encoder.encode(photo[:height, :width]) for _ in range(3)]
        resource_counts.add(len(cuda.live))
    assert len(resource_counts) == 1 and np.array_equal(frames[-1].symbols, first)
    with pytest.raises(InputError, match="larger `largest`"):
        encoder.encode(photo)
    assert np.array_equal(encoder.encode(photo[:16, :24]).symbols, first)
    del encoder
    gc.collect()
    assert not cuda.live


def test_cuda_failures_raise_and_leak_nothing(cuda):
    def run_three_times():
        spec = TensorSpec((2, 3), np.dtype(np.float16))
        cuda_pass = CudaPass(Cuda(), {"x": spec}, {"y": spec}, lambda *_: None)
        try:
            for _ in range(3):
                assert cuda_pass.run({"x": np.ones((2, 3), np.float32)})["y"].dtype == np.float16
        finally:
            cuda_pass.close()

    run_three_times()
    assert not cuda.live
    calls = list(cuda.calls)
    capture = range(calls.index("cudaStreamBeginCapture"), calls.index("cudaGraphLaunch"))
    for index, name in enumerate(calls, 1):
        cuda.calls, cuda.live, cuda.fail_at = [], {}, index
        if index - 1 in capture:
            run_three_times()
            assert "cudaGraphLaunch" not in cuda.calls and "cudaGetLastError" in cuda.calls
        else:
            with pytest.raises(EdgeJsccError, match=f"{name} with cudaErrorMemoryAllocation"):
                run_three_times()
        assert len(cuda.live) == ("Free" in name or "Destroy" in name)


@pytest.mark.parametrize("corruption", ["truncated", "altered", "another version", "another GPU"])
def test_invalid_cached_engine_is_rejected_and_rebuilt(corruption, install_tensorrt, cuda, onboard):
    install_tensorrt()
    (built,) = build_engines(onboard)
    content = built.path.read_bytes()
    if corruption == "truncated":
        built.path.write_bytes(content[:-100])
    elif corruption == "altered":
        built.path.write_bytes(content[:5000] + bytes([content[5000] ^ 1]) + content[5001:])
    elif corruption == "another version":
        install_tensorrt(VERSIONS[2])
    else:
        cuda.gpu_name = b"Thor"
    with pytest.raises(EdgeJsccError, match=r"no intact engine.*edgejscc build"):
        Encoder(onboard, "tensorrt")
    assert build_engines(onboard)[0].seconds is not None
    assert build_engines(onboard)[0].seconds is None


def test_engine_copied_to_another_key_is_rejected(install_tensorrt, board_bundle):
    install_tensorrt()
    encoder, decoder = build_engines(board_bundle)
    encoder.path.write_bytes(decoder.path.read_bytes())
    with pytest.raises(EdgeJsccError, match="no intact engine"):
        Encoder(board_bundle, "tensorrt")
    with pytest.warns(EdgeJsccWarning, match="did not load"):
        fallback = Encoder(board_bundle)
    assert fallback.route.backend != "tensorrt" and "edgejscc build" in fallback.notes[0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("parse", "cannot read the graph: unknown operator"),
        ("build", "could not build the engine: no tactic fits"),
        ("deserialize", "rebuild the engine"),
        ("context", "--largest"),
        ("execute", "failed to run"),
        ("answer", "failed its self-test"),
        ("replay", "failed its replay test"),
        ("overflow", "symbol power is 0"),
    ],
)
def test_failed_build_caches_nothing(fault, message, install_tensorrt, onboard, cli, cache):
    install_tensorrt().fault = fault
    code, _, err = cli("build", onboard)
    assert code == 1 and message in err and not list_suffixes(cache)


def test_failed_rebuild_keeps_cached_engine(install_tensorrt, onboard):
    state = install_tensorrt()
    build_engines(onboard)
    state.fault = "answer"
    with pytest.raises(EdgeJsccError, match="self-test"):
        build_engines(onboard, force=True)
    assert build_engines(onboard)[0].seconds is None
    state.fault = "timings"
    build_engines(onboard, force=True)
    assert state.builds[-1][1]._timings == b""


def test_optimization_profiles_follow_stride(board_bundle):
    manifest = Bundle(board_bundle).manifest

    def get_sizes(component, name, largest=None):
        sizes = resolve_tile_sizes(manifest, None, largest)
        return [shape[2:] for shape in make_optimization_profiles(manifest, component, sizes)[name]]

    assert get_sizes("encoder", "image") == [(8, 8), (512, 768), (2048, 2048)]
    assert get_sizes("decoder", "code") == [(1, 1), (64, 96), (256, 256)]
    assert get_sizes("encoder", "image", (301, 1024))[1:] == [(304, 768), (304, 1024)]


def test_two_dynamic_inputs_share_one_profile(install_tensorrt, board_bundle):
    install_tensorrt()
    graph = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[1, 3, h, w] image, float[1, 1, r, c] rate_map) => (float[1, 3, r, c] code) {
            pooled = MaxPool<kernel_shape=[32, 32], strides=[32, 32]>(image)
            code = Add(pooled, rate_map)
        }""")
    manifest = Bundle(board_bundle).manifest
    shapes = {"image": [1, 3, "H", "W"], "rate_map": [1, 1, "H/32", "W/32"]}
    ports = {"inputs": {name: {"shape": shape} for name, shape in shapes.items()}}
    interface = manifest.interface | {"encoder": ports}
    manifest = dataclasses.replace(manifest, stride=32, interface=interface)
    profiles = make_optimization_profiles(manifest, "encoder", resolve_tile_sizes(manifest))
    runner = tensorrt.EngineRunner(build_engine(graph.SerializeToString(), "fp32", profiles).engine)
    for size, cells in ((1, 1), (1, 1)), ((40, 2048), (2, 64)):
        code = runner.run(make_graph_inputs(manifest, "encoder", size))["code"]
        assert code.shape == (1, 3, *cells) and code.min() > 1
    runner.close()


def test_refused_capture_falls_back_to_enqueueing(install_tensorrt, cuda, onboard, photo):
    install_tensorrt().fault = "capture"
    assert "without a CUDA graph" in str(build_engines(onboard)[0])
    encoder = Encoder(onboard)
    first, *others = (encoder.encode(photo[:16, :24]).symbols for _ in range(4))
    assert all(np.array_equal(first, symbols) for symbols in others)
    assert "cudaGraphLaunch" not in cuda.calls


def test_version_8_loads_plugins_in_a_new_process(install_tensorrt, onboard):
    install_tensorrt("8.6.1")
    build_engines(onboard)
    assert not install_tensorrt("8.6.1").has_plugins
    assert Encoder(onboard).route.backend == "tensorrt"


def test_engine_survives_a_change_of_power_mode(install_tensorrt, cuda, onboard):
    install_tensorrt()
    build_engines(onboard)
    cuda.processor_count = 4
    assert Encoder(onboard).route.backend == "tensorrt"
    (result,) = build_engines(onboard)
    assert result.seconds is None and result.latency.gpu.endswith("4 processors")


def test_auto_selects_fastest_engine_that_passed(
    install_tensorrt, board_bundle, tmp_path, monkeypatch
):
    install_tensorrt()
    staged = InMemoryBundle.from_bundle(Bundle(shutil.copytree(board_bundle, tmp_path / "bundle")))
    reference = staged.manifest.get_variant("onnx-fp32")
    staged.put_variant(dataclasses.replace(reference, format="tensorrt"))
    bundle = write_bundle(staged)

    def select_precision(*latencies_ms):
        remaining = iter(latencies_ms)
        monkeypatch.setattr(engines, "measure_median_ms", lambda *_: next(remaining))
        build_engines(bundle, components=["encoder"])
        return Encoder(bundle).route.precision

    with monkeypatch.context() as patch:
        patch.setattr(engines, "_validate_fp16_power", Mock(side_effect=EdgeJsccError("overflow")))
        with pytest.raises(
            EdgeJsccError, match=r"(?s)fp16 encoder was not.*fp32 encoder was built"
        ):
            build_engines(bundle, components=["encoder"])
    encoder = Encoder(bundle)
    assert str(encoder.route) == "tensorrt fp32 on cuda" and not encoder.notes
    assert select_precision(2.0, 1.0) == "fp32" and select_precision(1.0, 2.0) == "fp16"


def test_export_builds_engines_if_tensorrt_is_available(install_tensorrt, board_bundle, cache):
    install_tensorrt()
    notes = build_tensorrt_engines(Bundle(board_bundle), "fp16")
    assert "ONNX Runtime as a proxy" in notes[0] and list_suffixes(cache).count(".engine") == 2


def test_build_rejects_invalid_arguments(install_tensorrt, edge_bundle, onboard, cli):
    install_tensorrt("8.5.2")
    for arguments, message in [
        ([edge_bundle], "--format tensorrt"),
        ([onboard, "--precision", "int8"], "--precision int8"),
        ([onboard, "--largest", "4096x4096"], "128 to 2048"),
        ([onboard, "--size", "512x512", "--largest", "256x256"], "must fit"),
        ([onboard], "8.5.2 is too old"),
    ]:
        code, _, err = cli("build", *arguments)
        assert code == 2 and message in err


def test_missing_tensorrt_error_names_source(onboard, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    code, _, err = cli("build", onboard)
    assert code == 2 and "comes with JetPack" in err
