"""The baselines of `verify`: PyTorch, and a plain export in TensorRT and ONNX Runtime on CUDA."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from edgejscc.enums import Component, Precision
from edgejscc.errors import EdgeJsccError
from edgejscc.runtime.backends import onnxruntime
from edgejscc.runtime.backends.base import Arrays
from edgejscc.runtime.backends.tensorrt import EngineRunner
from edgejscc.runtime.backends.tensorrt_builder import OptimizationProfile, build_baseline_engine

if TYPE_CHECKING:
    from torch import nn

    from edgejscc.models.base import Codec

# Runs a component on fixed inputs, from host memory to host memory, and returns its outputs.
BaselineFunction = Callable[[], list[NDArray[Any]]]


def find_torch_gpu() -> str | None:
    """Return PyTorch's name for the GPU, or None if this PyTorch cannot use one."""
    import torch

    return "cuda" if torch.cuda.is_available() else None


def _select_arguments(inputs: Arrays) -> Arrays:
    """Return a module's arguments in order. All take SNR and CBR, unless they have other inputs."""
    data_name, *other_names = inputs
    if set(other_names) == {"snr_db", "cbr"}:
        return {name: inputs[name] for name in (data_name, "snr_db", "cbr")}
    return {name: array for name, array in inputs.items() if name != "cbr"}


def write_plain_export(model: Codec, component: Component, inputs: Arrays, path: Path) -> None:
    """Write `torch.onnx.export`'s graph for exactly the shapes of `inputs`, with no rewrite."""
    import torch

    arguments = _select_arguments(inputs)
    torch.onnx.export(
        model.get_submodule(component),
        tuple(map(torch.from_numpy, arguments.values())),
        path,
        input_names=list(arguments),
        output_names=["code"] if component == Component.ENCODER else list(model.output_names),
        external_data=False,
        verbose=False,
    )


@contextmanager
def load_in_pytorch(
    module: nn.Module, precision: Precision, inputs: Arrays, device: str
) -> Iterator[BaselineFunction]:
    """Run the module eagerly with cuDNN's autotuner, and for FP16 under autocast."""
    import torch

    module = module.to(device)
    tensors = [torch.from_numpy(array) for array in _select_arguments(inputs).values()]
    torch.backends.cudnn.benchmark = True

    def run_module() -> list[NDArray[Any]]:
        outputs = module(*(tensor.to(device) for tensor in tensors))
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        return [output.cpu().numpy() for output in outputs]

    is_fp16 = precision == Precision.FP16
    with torch.inference_mode(), torch.autocast(device, torch.float16, enabled=is_fp16):
        yield run_module


@contextmanager
def load_in_tensorrt(
    graph: bytes, precision: Precision, inputs: Arrays, output_names: list[str]
) -> Iterator[BaselineFunction]:
    """Build for the one shape of `inputs`, and run with our pinned buffers and CUDA graph."""
    profiles = {name: OptimizationProfile(*[array.shape] * 3) for name, array in inputs.items()}
    with closing(EngineRunner(build_baseline_engine(graph, precision, profiles))) as runner:

        def run_engine() -> list[NDArray[Any]]:
            outputs = runner.run(inputs)
            return [outputs[name] for name in output_names]

        yield run_engine


@contextmanager
def load_in_onnxruntime(graph: bytes, inputs: Arrays) -> Iterator[BaselineFunction]:
    """Run the graph with the CUDA provider's default options."""
    ort = onnxruntime.import_backend_module()
    if hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    session = ort.InferenceSession(graph, providers=["CUDAExecutionProvider"], enable_fallback=0)
    if session.get_providers()[0] != "CUDAExecutionProvider":
        raise EdgeJsccError("CUDA did not start; check the driver, CUDA and cuDNN")
    feed = {tensor.name: inputs[tensor.name] for tensor in session.get_inputs()}
    yield lambda: session.run(None, feed)
