"""Compares exported graphs with PyTorch, at sizes, SNRs and CBRs other than the traced ones."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction

import numpy as np
import torch
from numpy.typing import NDArray

from edgejscc.enums import Component, Precision
from edgejscc.errors import EdgeJsccError, summarize_error
from edgejscc.export.trace import get_input_name, get_input_names, get_output_names
from edgejscc.imaging.patterns import make_test_pattern
from edgejscc.imaging.pixels import to_planar
from edgejscc.models.base import Codec
from edgejscc.runtime.backends.base import Arrays, InferenceSession, make_conditioning_inputs
from edgejscc.runtime.selftest import TOLERANCES
from edgejscc.tasks.base import compute_relative_error
from edgejscc.tasks.registry import get_task_class
from edgejscc.variable_rate.simulation import SimulatedTile

FP32_TOLERANCE = 1e-3
# The (rows, columns) of the code in each test case.
_CODE_SIZES = ((9, 17), (20, 6), (1, 1))


class OutputMismatchError(EdgeJsccError):
    """An exported graph does not compute the same function as the PyTorch model."""


@torch.no_grad()
def run_torch_component(model: Codec, component: Component, inputs: Arrays) -> Arrays:
    """Run the PyTorch module of `component` on named float32 arrays, like an `InferenceSession`."""
    tensors = (torch.from_numpy(inputs[name]) for name in get_input_names(component, model))
    result = model.get_submodule(component)(*tensors)
    outputs = result if isinstance(result, tuple) else (result,)
    names = get_output_names(model, component)
    return {name: tensor.numpy() for name, tensor in zip(names, outputs, strict=True)}


def _run_session(session: InferenceSession, component: Component, inputs: Arrays) -> Arrays:
    try:
        return {name: array.copy() for name, array in session.run(inputs).items()}
    except Exception as error:  # Each backend has its own exception types.
        shape = inputs[get_input_name(component)].shape
        raise OutputMismatchError(
            f"The exported {component} fails on input shape {shape}: {summarize_error(error)}"
        ) from error


def _compute_error(model: Codec, component: Component, actual: Arrays, expected: Arrays) -> float:
    if component == Component.ENCODER:
        return compute_relative_error(actual["code"], expected["code"])
    return get_task_class(model.output).compute_output_error(actual, expected)


def _validate_rate_mask(actual: Arrays, expected: Arrays, is_int8: bool, case: str) -> None:
    actual_count, expected_count = (
        np.flatnonzero(outputs["code"]).max(initial=-1) // 2 + 1 for outputs in (actual, expected)
    )
    # INT8 may round the last symbols to zero, but must not exceed the symbol budget.
    if actual_count > expected_count or (actual_count < expected_count and not is_int8):
        raise OutputMismatchError(
            f"Encoder rate mask mismatch: the graph emits {actual_count} symbols and PyTorch "
            f"{expected_count} ({case})."
        )


def _validate_conditioning(
    model: Codec, component: Component, session: InferenceSession, inputs: Arrays, outputs: Arrays
) -> None:
    """Require that the highest SNR and the lowest CBR each change `outputs`."""
    config = model.config
    changes = make_conditioning_inputs(config.snr_db_range[1], float(Fraction(config.cbr_range[0])))
    if "rate_map" in inputs:
        changes["rate_map"] = np.zeros_like(inputs["rate_map"])
    for name in changes.keys() & model.get_conditioning_inputs(component):
        # Gates are initialized to exactly 1, so an untrained model ignores their inputs.
        is_untrained_gate = name != "cbr" and model.provenance.source == "random"
        if np.array_equal(changes[name], inputs[name]) or is_untrained_gate:
            continue
        changed = _run_session(session, component, {**inputs, name: changes[name]})
        if all(np.array_equal(changed[key], outputs[key]) for key in outputs):
            raise OutputMismatchError(f"The {component}'s input '{name}' has no effect.")


def _make_case_inputs(
    model: Codec, image: NDArray[np.uint8], snr_db: float, cbr: float, rng: np.random.Generator
) -> tuple[Arrays, NDArray[np.float32]]:
    """Return the inputs of both components, and PyTorch's code before the noise was added."""
    if model.variable_rate:
        tile = SimulatedTile(model.variable_rate, image, snr_db, cbr, model.config.snr_db_range[0])
        code = run_torch_component(model, Component.ENCODER, tile.encoder_inputs)["code"]
        return tile.encoder_inputs | tile.make_decoder_inputs(code, rng), code
    inputs = {"image": to_planar(image), **make_conditioning_inputs(snr_db, cbr)}
    code = run_torch_component(model, Component.ENCODER, inputs)["code"]
    # The noise also covers the masked positions, which the decoder must ignore.
    return inputs | {"code": code + 0.2 * rng.standard_normal(code.shape, np.float32)}, code


def validate_outputs(
    model: Codec,
    sessions: Mapping[Component, InferenceSession],
    tile: tuple[int, int] | None = None,
    tolerance: float = FP32_TOLERANCE,
) -> float:
    """Return the largest relative error of `sessions` against `model`, over three test cases.

    Args:
        model: The reference model.
        sessions: The exported graph of one or both components.
        tile: The fixed (height, width) of the graphs, or None for dynamic shapes.
        tolerance: The largest relative L2 error to accept.

    Raises:
        OutputMismatchError: If a graph fails, exceeds `tolerance`, has another rate mask than
            `model`, or ignores a conditioning input.
    """
    min_snr, max_snr = model.config.snr_db_range
    min_cbr, max_cbr = (float(Fraction(text)) for text in model.config.cbr_range)
    snrs_db = min_snr, max_snr, 0.7 * min_snr + 0.3 * max_snr
    cbrs = max_cbr, min_cbr, 0.6 * min_cbr + 0.4 * max_cbr
    rng = np.random.default_rng(0)
    max_error, is_int8 = 0.0, tolerance >= TOLERANCES[Precision.INT8]
    for code_size, snr_db, cbr in zip(_CODE_SIZES, snrs_db, cbrs, strict=True):
        height, width = tile or (count * model.config.stride for count in code_size)
        case = f"size={height}x{width}, snr_db={snr_db:g}, cbr={cbr:.3f}"
        # A single position is mostly padding, with values of a few INT8 scales.
        checks_only_shapes = is_int8 and tile is None and code_size == (1, 1)
        image = make_test_pattern(height, width, model.config.bands)
        if tolerance > FP32_TOLERANCE:
            image = model.make_validation_image(image)
        inputs, code = _make_case_inputs(model, image, snr_db, cbr, rng)
        for component, session in sessions.items():
            is_encoder = component == Component.ENCODER
            expected = (
                {"code": code} if is_encoder else run_torch_component(model, component, inputs)
            )
            actual = _run_session(session, component, inputs)
            error = _compute_error(model, component, actual, expected)
            if checks_only_shapes and np.isfinite(error):
                error = 0
            if not error <= tolerance:
                raise OutputMismatchError(
                    f"{component.capitalize()} output mismatch against PyTorch: "
                    f"relative_error={error:.1e} exceeds tolerance={tolerance:.1e} ({case})."
                )
            if is_encoder and "cbr" in model.get_conditioning_inputs(component):
                _validate_rate_mask(actual, expected, is_int8, case)
            if code_size == _CODE_SIZES[0]:
                _validate_conditioning(model, component, session, inputs, actual)
            max_error = max(max_error, error)
    return max_error
