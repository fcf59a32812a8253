"""The buffers on a real GPU. Needs only NumPy and cuda-bindings, and runs with --noconftest."""

import numpy as np
import pytest

from edgejscc.errors import EdgeJsccError
from edgejscc.runtime.backends.cuda_buffers import Cuda, CudaPass, TensorSpec

IMAGE = TensorSpec((1, 3, 1024, 2048), np.dtype(np.float32))
SCALAR = TensorSpec((1,), np.dtype(np.float32))


@pytest.fixture
def gpu():
    try:
        cuda = Cuda()
        print(cuda.describe_gpu())
    except (EdgeJsccError, RuntimeError) as error:
        pytest.skip(f"needs an NVIDIA GPU: {error}")
    return cuda


def make_copy_pass(cuda, enqueued):
    """A pass whose work on the device is to copy each input to an output."""
    inputs = {"image": IMAGE, "snr_db": SCALAR}

    def enqueue(addresses, stream):
        enqueued.append(stream)
        direction = cuda.api.cudaMemcpyKind.cudaMemcpyDeviceToDevice
        for name, spec in inputs.items():
            size = int(np.prod(spec.shape)) * spec.dtype.itemsize
            cuda(
                "cudaMemcpyAsync",
                addresses[f"{name}.out"],
                addresses[name],
                size,
                direction,
                stream,
            )

    return CudaPass(cuda, inputs, {f"{name}.out": spec for name, spec in inputs.items()}, enqueue)


def test_graph_replay_reads_new_inputs(gpu):
    enqueued, rng = [], np.random.default_rng(0)
    cuda_pass = make_copy_pass(gpu, enqueued)
    for snr_db in range(6):
        image = rng.random(IMAGE.shape, np.float32)
        outputs = cuda_pass.run({"image": image, "snr_db": np.float32([snr_db])})
        assert np.array_equal(outputs["image.out"], image) and outputs["snr_db.out"] == snr_db
    cuda_pass.close()
    assert len(enqueued) == 2 and 0 not in enqueued


def test_refused_capture_falls_back_to_enqueueing(gpu):
    def enqueue(addresses, stream):
        direction = gpu.api.cudaMemcpyKind.cudaMemcpyDeviceToDevice
        gpu("cudaMemcpyAsync", addresses["y"], addresses["x"], 4, direction, stream)
        gpu("cudaStreamSynchronize", stream)  # which invalidates a capture

    cuda_pass = CudaPass(gpu, {"x": SCALAR}, {"y": SCALAR}, enqueue)
    assert [cuda_pass.run({"x": np.float32([x])})["y"].item() for x in range(4)] == [0, 1, 2, 3]
    assert not cuda_pass.uses_cuda_graph
    cuda_pass.close()


def test_close_frees_device_memory(gpu):
    def measure_free_memory(pass_count):
        for _ in range(pass_count):
            cuda_pass = make_copy_pass(gpu, [])
            for _ in range(3):
                cuda_pass.run({"image": np.float32(1), "snr_db": np.float32([0])})
            cuda_pass.close()
        return gpu("cudaMemGetInfo")

    # A leak would take 50 MB for each pass.
    assert measure_free_memory(1) - measure_free_memory(20) < 100e6


def test_failed_allocation_raises(gpu):
    with pytest.raises(EdgeJsccError, match="cudaMalloc with cudaErrorMemoryAllocation"):
        gpu("cudaMalloc", 2**50)
    gpu.api.cudaGetLastError()
