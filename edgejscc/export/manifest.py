"""Builds a model's pair id, manifest and known answer."""

from __future__ import annotations

import hashlib
import json
from fractions import Fraction
from typing import Any

import numpy as np

from edgejscc.bundle.manifest import CONVENTIONS, FORMAT_VERSION, Manifest, create_manifest
from edgejscc.bundle.writer import get_known_answer_size, serialize_known_answer
from edgejscc.enums import Component, TaskType
from edgejscc.export.costs import count_module_costs
from edgejscc.export.validation import run_torch_component
from edgejscc.imaging.patterns import make_test_pattern
from edgejscc.imaging.pixels import from_planar, to_planar
from edgejscc.models.base import Codec
from edgejscc.rate import compute_symbol_budget
from edgejscc.runtime.component import make_cbr_input
from edgejscc.variable_rate.simulation import SimulatedTile

# The keys of `Codec.get_details` whose values are English sentences.
_PROSE_KEYS = ("preprocess", "postprocess")


def compute_pair_id(model: Codec) -> str:
    """Return 16 hex digits that identify the weights of `model` in every format and precision.

    Version 1 ids also hash descriptive sentences. `model.provenance` selects the version.
    """
    version, details = model.provenance.pair_id_version, model.get_details()
    identity: list[Any] = [model.name, CONVENTIONS, details]
    if version > 1:
        identity = [version, model.name, {k: v for k, v in details.items() if k not in _PROSE_KEYS}]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode())
    for key, tensor in sorted(model.state_dict().items()):
        digest.update(f"{key}{list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().numpy().astype("<f4").tobytes())
    return digest.hexdigest()[:16]


def _describe_interface(model: Codec) -> dict[str, Any]:
    config, stride = model.config, model.config.stride
    image_size: Any = model.tile or ("H", "W")

    def divide_size(divisor: int) -> list[int | str]:
        return [size // divisor if model.tile else f"{size}/{divisor}" for size in image_size]

    code_size, shapes = divide_size(stride), {}
    if info := model.variable_rate:
        code_size = divide_size(info.code_stride)
        shapes = {"rate_map": [1, 1, *divide_size(info.cell_size)], "band_means": [1, config.bands]}
    image = {"dtype": "float32", "shape": [1, config.bands, *image_size], "range": [0, 1]}
    code = {"dtype": "float32", "shape": [1, config.code_channels, *code_size]}
    encoder_code = code
    if info and info.allocation is None:  # the last channel is the rate map
        encoder_code = code | {"shape": [1, config.code_channels + 1, *code_size]}
    encoder_inputs, decoder_inputs = (
        {
            name: {"dtype": "float32", "shape": shapes.get(name, [1])}
            for name in model.get_conditioning_inputs(item)
        }
        for item in Component
    )
    output: dict[str, Any] = {"dtype": "float32"}
    postprocess = "see details"
    if model.output == TaskType.RECONSTRUCTION:
        output = image
        postprocess = "crop the padding; clip to 0..1; multiply by the white level; round"
    outputs = dict.fromkeys(model.output_names, output)
    return {
        "encoder": {
            "inputs": {"image": image, **encoder_inputs},
            "outputs": {"code": encoder_code},
        },
        "decoder": {"inputs": {"code": code, **decoder_inputs}, "outputs": outputs},
        "tflite": "image is 1 x H x W x C; all else is as above",
        "preprocess": "divide by the white level (255 for 8 bits); "
        f"repeat the last row and column up to a multiple of {stride}",
        "postprocess": postprocess,
    }


def build_manifest(model: Codec, default_cbr: Fraction) -> Manifest:
    """Return the manifest of a bundle of `model` that has no variants yet."""
    config = model.config
    return create_manifest(
        model=model.name,
        pair_id=compute_pair_id(model),
        weights=model.provenance.source,
        output=model.output,
        bands=config.bands,
        stride=config.stride,
        code_channels=config.code_channels,
        default_cbr=str(default_cbr),
        cbr_range=config.cbr_range,
        snr_db_range=config.snr_db_range,
        interface=_describe_interface(model),
        costs=count_module_costs(model),
        fp32_only=model.fp32_only,
        details=model.get_details(),
        format_version=FORMAT_VERSION if model.variable_rate else 1,
        psnr_coefficients=model.provenance.psnr_coefficients,
    )


def build_known_answer(model: Codec, tile: tuple[int, int] | None) -> bytes:
    """Return an .npz file of PyTorch's outputs for a test pattern over a noiseless channel.

    Args:
        model: The reference model. It runs at the middle of its SNR and CBR ranges.
        tile: The fixed (height, width) of the variant, or None for dynamic shapes.
    """
    config = model.config
    height, width = get_known_answer_size(config.stride, tile)
    image = model.make_validation_image(make_test_pattern(height, width, config.bands))
    snr_db = sum(config.snr_db_range) / 2
    cbr = sum(map(Fraction, config.cbr_range), Fraction()) / 2
    if model.variable_rate:
        simulated = SimulatedTile(model.variable_rate, image, snr_db, cbr, config.snr_db_range[0])
        code = run_torch_component(model, Component.ENCODER, simulated.encoder_inputs)["code"]
        inputs, symbols = simulated.make_decoder_inputs(code), simulated.pack(code)
        if model.variable_rate.allocation is None:
            cbr = Fraction(symbols.size, image.size)
    else:
        symbol_count = compute_symbol_budget(cbr, image.shape)
        inputs = {
            "image": to_planar(image),
            "snr_db": np.array([snr_db], np.float32),
            "cbr": make_cbr_input(symbol_count, image.size),
        }
        inputs["code"] = run_torch_component(model, Component.ENCODER, inputs)["code"]
        symbols = inputs["code"].reshape(-1)[: 2 * symbol_count].view(np.complex64)
    outputs = run_torch_component(model, Component.DECODER, inputs)
    if model.output == TaskType.RECONSTRUCTION:
        expected = {"decoded": from_planar(outputs["image"])}
    else:
        expected = {f"output.{name}": array for name, array in outputs.items()}
    return serialize_known_answer(image, snr_db, cbr, symbols, expected)
