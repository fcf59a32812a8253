"""Opens a bundle's encoder, decoder or both for the package's own use, without warnings."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from edgejscc.bundle import Manifest
from edgejscc.bundle.reader import Bundle, open_bundle
from edgejscc.enums import AUTO, Backend, Component, Precision
from edgejscc.runtime.backends import BACKENDS
from edgejscc.runtime.decoder import Decoder
from edgejscc.runtime.encoder import Encoder
from edgejscc.runtime.execution import ExecutionConfig, ExecutionOptions, resolve_options


def open_component(
    bundle: Bundle | str | Path,
    component: Component,
    execution: ExecutionConfig,
    threads: int | None = None,
) -> Encoder | Decoder:
    """Open `component` on exactly `execution`. `threads` is None for all cores."""
    component_class = Encoder if component == Component.ENCODER else Decoder
    return component_class(bundle, **execution._asdict(), threads=threads, warn=False)


def open_pair(
    bundle: Bundle | str | Path,
    backend: str | None = AUTO,
    precision: str | None = AUTO,
    threads: int | None = None,
    device: str | None = AUTO,
) -> tuple[Encoder, Decoder]:
    """Open both components with the arguments of `Encoder`. The caller reports their `notes`.

    A decoder that has only an FP32 ONNX graph uses it, regardless of the arguments.
    """
    bundle = open_bundle(bundle)
    options = ExecutionOptions.parse(backend, precision, threads, device)
    encoder = Encoder(bundle, **asdict(options), warn=False)
    options = resolve_options(bundle.manifest, Component.DECODER, options)
    return encoder, Decoder(bundle, **asdict(options), warn=False)


def get_reference_execution() -> ExecutionConfig:
    """Return the FP32 baseline for comparisons: ONNX Runtime if installed, or else OpenVINO."""
    has_onnxruntime = BACKENDS[Backend.ONNXRUNTIME].is_installed()
    backend = Backend.ONNXRUNTIME if has_onnxruntime else Backend.OPENVINO
    return ExecutionConfig(backend, Precision.FP32)


def has_reference_graphs(manifest: Manifest) -> bool:
    """Return whether the bundle has both FP32 ONNX graphs, and this machine can run them."""
    execution = get_reference_execution()
    variant = execution.get_variant(manifest)
    return (
        variant is not None
        and variant.graphs.keys() >= set(Component)
        and not execution.get_unavailable_reason()
    )


def open_reference_pair(bundle: Bundle, threads: int | None = None) -> tuple[Encoder, Decoder]:
    """Open both components on `get_reference_execution()`. `threads` is None for all cores."""
    return open_pair(bundle, **get_reference_execution()._asdict(), threads=threads)
