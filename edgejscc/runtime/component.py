"""`CodecComponent`, the base class of `Encoder` and `Decoder`."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray

from edgejscc.bundle import Bundle, Variant
from edgejscc.bundle.reader import open_bundle
from edgejscc.enums import AUTO, Component, Precision
from edgejscc.errors import EdgeJsccError, InputError, emit_warnings, summarize_error
from edgejscc.imaging.band_mapping import MAPPING_KEY
from edgejscc.imaging.tiling import Tiling
from edgejscc.link.frame import Header
from edgejscc.rate import Ratio, ceil_divide, validate_snr
from edgejscc.runtime.backends.base import Arrays, InferenceSession
from edgejscc.runtime.budget import count_network_symbols, get_budget_notes, resolve_frame_cbr
from edgejscc.runtime.execution import (
    ExecutionConfig,
    ExecutionOptions,
    open_session,
    select_executions,
)
from edgejscc.tasks.registry import create_task

DEFAULT_SNR_DB = 10.0
# The smallest fraction of the area of fixed-size tiles that an image must cover.
MIN_TILE_COVERAGE = Fraction(1, 4)


class SessionLoadError(EdgeJsccError):
    """No execution configuration loaded. The one argument is why the last one failed."""

    def __str__(self) -> str:
        return f"{self.args[0]}. Run 'edgejscc doctor'."


def make_cbr_input(symbols: int, source_values: int) -> NDArray[np.float32]:
    """Return the graph input `cbr`, float32 of shape (1,), that selects an exact symbol count.

    Args:
        symbols: The number of complex symbols that the graph's float32 arithmetic must compute.
        source_values: The tile's C * H * W.
    """
    cbr = np.float32((symbols + 0.5) / source_values)
    while (count := int(cbr * np.float32(source_values) * np.float32(1 + 2**-23))) != symbols:
        cbr = np.nextafter(cbr, np.float32(1 if count < symbols else 0))
    return np.array([cbr])


class CodecComponent:
    """A bundle's encoder or decoder graph, loaded in the fastest available backend.

    Attributes:
        task: The model's task, which prepares inputs and assembles results.
        route: The execution configuration that was selected.
        variant: The variant whose graph runs.
        notes: Sentences for reports: backend fallbacks, and unmeasured or excessive accuracy loss.
    """

    component: ClassVar[Component]
    route: ExecutionConfig
    variant: Variant

    def __init__(
        self,
        bundle: Bundle | str | Path,
        backend: str | None = AUTO,
        precision: str | None = AUTO,
        threads: int | None = None,
        device: str | None = AUTO,
        *,
        warn: bool = True,
    ) -> None:
        """Load the graph.

        Args:
            bundle: A bundle or a pack, or its path.
            backend: "onnxruntime", "openvino", "litert", "tensorrt" or "auto".
            precision: "fp32", "fp16", "bf16", "int8", or "auto" for the fastest that passed the
                accuracy gate.
            threads: The number of CPU threads, or None to select it by the size of the tile.
            device: "cpu", "cuda" or "auto".
            warn: Whether to issue `notes` as `EdgeJsccWarning`s.

        Raises:
            InputError: If the bundle is invalid, or no configuration matches the arguments.
            SessionLoadError: If every matching configuration fails to load.
        """
        self.bundle = open_bundle(bundle)
        self.manifest = self.bundle.manifest
        self.task = create_task(self.manifest)
        self.notes: list[str] = []
        self._options = ExecutionOptions.parse(backend, precision, threads, device)
        self._lock = threading.Lock()
        self._load_first_usable_execution()
        record = self.route.get_accuracy_record(self.manifest)
        if self.route.precision != Precision.FP32 and record is None:
            self.notes.append(f"The loss of {self.route} has not been measured for this bundle.")
        elif record and not record.passed:
            self.notes.append(
                f"{self.route} failed the gate: {record.mean_drop:.2f} {record.unit} lost."
            )
        if warn:
            emit_warnings(self.notes)

    def get_frame_notes(self, header: Header) -> list[str]:
        """Return `notes` and the notes on the rate of the frame with `header`."""
        return [*self.notes, *get_budget_notes(self.manifest, header)]

    def make_header(
        self,
        shape: tuple[int, ...],
        snr_db: float = DEFAULT_SNR_DB,
        cbr: Ratio | None = None,
        bits: int = 8,
        white_level: int = 255,
        metadata: dict[str, Any] | None = None,
    ) -> Header:
        """Return the frame header for an image.

        Args:
            shape: The image's (H, W, C).
            snr_db: The assumed channel SNR in dB, which is clamped to the trained range.
            cbr: Complex symbols per source value, or None for the model's default.
            bits: The size of a sample, 8 or 16.
            white_level: The sample value that maps to 1.0.
            metadata: JSON values that the frame carries, such as georeferencing.
        """
        height, width, bands = shape
        manifest = self.manifest
        self._check_shape(shape, MAPPING_KEY in (metadata or {}))
        fixed_tile = self.variant.tile
        if fixed_tile:
            tiling = Tiling.for_fixed_shape(height, width, fixed_tile)
        else:
            group_count = ceil_divide(bands, manifest.bands)
            tiling = Tiling.for_dynamic_shape(height, width, manifest.stride, group_count)
        header = Header(
            manifest.pair_id,
            (height, width, bands),
            tiling,
            resolve_frame_cbr(manifest, shape, tiling, cbr),
            manifest.clamp_snr(validate_snr(snr_db)),
            metadata or {},
            bits,
            white_level,
        )
        tiled_area = header.tile_count * tiling.height * tiling.width
        if fixed_tile and height * width < MIN_TILE_COVERAGE * tiled_area:
            raise InputError(
                f"A {height}x{width} image would spend most of its symbols on padding in the fixed "
                f"{tiling.height}x{tiling.width} tile of {self.variant.name}. "
                "Export a smaller `tile`."
            )
        return header

    def _check_shape(self, shape: tuple[int, ...], has_mapping: bool) -> None:
        if 0 in shape[:2]:
            raise InputError(f"The image is empty: its shape is {shape}.")
        if shape[2] != self.manifest.bands and not has_mapping:
            raise InputError(
                f"The model takes {self.manifest.bands} bands, but the image has {shape[2]}."
            )

    def _load_first_usable_execution(self) -> None:
        """Set `route` and `variant`, and add a note for each configuration that fails."""
        for execution in select_executions(self.manifest, self.component, self._options):
            try:
                reason = self._load_execution(execution)
            except InputError:
                raise
            except Exception as error:  # each backend has its own exception types
                reason = f"{execution} did not load: {summarize_error(error)}"
            if reason is None:
                return
            self.notes.append(reason)
        raise SessionLoadError(self.notes[-1])

    def _load_execution(self, execution: ExecutionConfig) -> str | None:
        """Load the graph, and return why automatic selection rejects `execution`, or None."""
        self.route = execution
        self.variant = cast(Variant, execution.get_variant(self.manifest))
        session = self._open_session(True, self._options.threads)
        self._supports_packed_pixels = session.packed_pixels
        self._sessions = {(session.packed_pixels, self._options.threads): session}
        if self._options.precision or execution.precision == Precision.FP32:
            return None
        # A circular import: the known-answer test opens another Encoder or Decoder.
        from edgejscc.runtime.qualification import get_rejection_reason

        return get_rejection_reason(self.bundle, self.component, execution)

    def _open_session(self, packed_pixels: bool, threads: int | None) -> InferenceSession:
        is_fp32_only = self.component in self.manifest.fp32_only
        return open_session(
            self.bundle.read(self.variant.graphs[self.component]),
            self.route,
            threads=threads,
            packed_pixels=packed_pixels,
            fp32_residual_path=is_fp32_only or self.variant.info.fp32_residual_path,
        )

    def _packs_pixels(self, header: Header) -> bool:
        """Return whether the graph's `image` is 1 x H x W x C uint8 for this frame."""
        return self._supports_packed_pixels and (header.bits, header.white_level) == (8, 255)

    def _run_graph(
        self, tensors: Arrays, header: Header, snr_db: float, use_floats: bool = False
    ) -> Arrays:
        """Run one tile. The caller must hold `_lock` for as long as it uses the outputs.

        `tensors` may override `snr_db`. With `use_floats`, `image` is never packed.
        """
        inputs = self._add_conditioning_inputs(tensors, header, snr_db)
        with self._select_session(header, use_floats) as session:
            return session.run(inputs)

    def _prepare_graph(self, tensors: Arrays, header: Header) -> None:
        """Compile for the shapes of `tensors`. The caller must hold `_lock`."""
        inputs = self._add_conditioning_inputs(tensors, header, header.snr_db)
        with self._select_session(header) as session:
            session.prepare(inputs)

    def _add_conditioning_inputs(self, tensors: Arrays, header: Header, snr_db: float) -> Arrays:
        tile_values = header.tiling.height * header.tiling.width * self.manifest.bands
        cbr = make_cbr_input(count_network_symbols(self.manifest, header), tile_values)
        return {"snr_db": np.array([snr_db], np.float32), "cbr": cbr, **tensors}

    @contextmanager
    def _select_session(
        self, header: Header, use_floats: bool = False
    ) -> Iterator[InferenceSession]:
        """Yield the session for this frame, and convert backend exceptions to `EdgeJsccError`."""
        tiling = header.tiling
        macs = self.manifest.costs[self.component].count_macs(tiling.height, tiling.width)
        threads = self._options.threads or self.route.select_thread_count(macs)
        key = (self._packs_pixels(header) and not use_floats, threads)
        try:
            if key not in self._sessions:
                self._sessions[key] = self._open_session(*key)
            yield self._sessions[key]
        except EdgeJsccError:
            raise
        except Exception as error:
            raise EdgeJsccError(f"{self.route} failed: {summarize_error(error)}") from error
