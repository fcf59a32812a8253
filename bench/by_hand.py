"""Baselines for `speed.py`: export and quantization without edgejscc, at each tool's defaults.

The graphs have the fixed size of the test images, which is the fastest choice in every backend.
They take minutes to build, so they are cached in a directory named after the weights and the size.
"""

import copy
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from edgejscc.enums import Component
from edgejscc.export.trace import get_input_names, make_example_inputs, silence_exporter
from edgejscc.imaging.pixels import from_planar, to_planar
from edgejscc.runtime.backends import litert, onnxruntime, openvino
from edgejscc.runtime.backends.base import count_usable_cores


def export_plain_onnx(model, size: tuple[int, int], directory: Path) -> dict[str, Path]:
    paths = {component: directory / f"plain.{component}.onnx" for component in Component}
    for component, path in paths.items():
        if not path.exists():
            with silence_exporter():
                inputs = make_example_inputs(model, component, *size)
                names = get_input_names(component, model)
                module = model.get_submodule(component)
                torch.onnx.export(
                    module, inputs, path, input_names=names, external_data=False, verbose=False
                )
    return paths


def load_in_onnxruntime(path: Path) -> Callable:
    session = onnxruntime.import_backend_module().InferenceSession(
        path, providers=["CPUExecutionProvider"]
    )
    return lambda inputs: session.run(None, inputs)[0]


def load_in_openvino(path: Path) -> Callable:
    request = (
        openvino.import_backend_module().Core().compile_model(path, "CPU").create_infer_request()
    )
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def quantize_static(source: Path, feeds: Sequence[dict]) -> Path:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self):
            return next(self.remaining, None)

    target = source.with_name(source.name.replace("plain", "quantize_static"))
    if not target.exists():
        unsigned = quantization.QuantType.QUInt8
        with silence_exporter():
            quantization.quantize_static(
                source, target, Reader(), per_channel=True, activation_type=unsigned
            )
    return target


def quantize_with_nncf(source: Path, feeds: Sequence[dict]) -> Path:
    target = source.with_name(source.stem.replace("plain", "nncf") + ".xml")
    if not target.exists():
        os.environ["NNCF_CI"] = "1"  # disables its telemetry
        ov = openvino.import_backend_module()
        import nncf

        model = nncf.quantize(
            ov.Core().read_model(source), nncf.Dataset(feeds), subset_size=len(feeds)
        )
        ov.save_model(model, target, compress_to_fp16=False)
    return target


class CroppedTransposedConv(torch.nn.Module):
    """The same function without `output_padding`, which litert-torch cannot convert."""

    def __init__(self, conv: torch.nn.ConvTranspose2d) -> None:
        super().__init__()
        self.conv, self.start = conv, int(conv.padding[0])
        conv.padding = conv.output_padding = (0, 0)

    def forward(self, x):
        rows, columns = (slice(self.start, self.start + 2 * length) for length in x.shape[2:])
        return self.conv(x)[:, :, rows, columns]


def export_plain_tflite(model, size: tuple[int, int], directory: Path) -> dict[str, Path]:
    paths = {component: directory / f"litert_torch.{component}.tflite" for component in Component}
    for component, path in paths.items():
        if not path.exists():
            import litert_torch

            module = copy.deepcopy(model.get_submodule(component))
            for name, layer in list(module.named_modules()):
                if isinstance(layer, torch.nn.ConvTranspose2d):
                    module.set_submodule(name, CroppedTransposedConv(layer))
            litert_torch.convert(
                module.eval(), make_example_inputs(model, component, *size)
            ).export(str(path))
    return paths


def _name_by_position(inputs: dict) -> dict:
    return {f"args_{index}": array for index, array in enumerate(inputs.values())}


def quantize_with_litert(recipe_name: str, source: Path, feeds: Sequence[dict]) -> Path:
    target = source.with_name(source.name.replace("litert_torch", recipe_name))
    if not target.exists():
        from ai_edge_quantizer import quantizer, recipe

        job, ranges = quantizer.Quantizer(str(source), getattr(recipe, recipe_name)()), None
        if job.need_calibration:
            ranges = job.calibrate({"serving_default": list(map(_name_by_position, feeds))})
        target.write_bytes(job.quantize(ranges, enable_progress_report=False).quantized_model)
    return target


def load_in_litert(path: Path) -> Callable:
    """Use all cores instead of the default of one. Inputs and outputs may be float32 or int8."""
    interpreter = litert.import_backend_module().Interpreter(
        str(path), num_threads=count_usable_cores()
    )
    interpreter.allocate_tensors()
    runner = interpreter.get_signature_runner()
    ports, (output,) = runner.get_input_details(), runner.get_output_details().values()

    def run(inputs):
        arguments = _name_by_position(inputs)
        for name, array in arguments.items():
            scale, zero_point = ports[name]["quantization"]
            if scale:
                arguments[name] = (
                    np.rint(array / scale + zero_point).clip(-128, 127).astype(np.int8)
                )
        (result,), (scale, zero_point) = runner(**arguments).values(), output["quantization"]
        return (result.astype(np.float32) - zero_point) * scale if scale else result

    return run


class BaselineCodec:
    """Runs baseline graphs from array to array, with the interface of `speed.BundleCodec`."""

    def __init__(self, paths: dict[str, Path], load: Callable[[Path], Callable]) -> None:
        self.runs = {component: load(path) for component, path in paths.items()}
        files = [file for path in paths.values() for file in path.parent.glob(f"{path.stem}.*")]
        self.bytes = sum(file.stat().st_size for file in files)

    def encode(self, image, snr_db, cbr):
        self.conditioning = {"snr_db": np.float32([snr_db]), "cbr": np.float32([cbr])}
        code = self.runs["encoder"]({"image": to_planar(image), **self.conditioning})
        self.code = np.zeros(code.shape, np.float32)
        return code.reshape(-1)[: 2 * int(cbr * image.size)].view(np.complex64)

    def make_decoder_inputs(self, symbols) -> dict:
        self.code.reshape(-1)[: 2 * symbols.size] = symbols.view(np.float32)
        return {"code": self.code, **self.conditioning}

    def decode(self, symbols):
        return from_planar(self.runs["decoder"](self.make_decoder_inputs(symbols)))
