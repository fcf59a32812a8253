"""The ground `Decoder`, which converts received frames to images or task results."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.enums import Component
from edgejscc.errors import InputError, emit_warnings
from edgejscc.imaging.masks import MASK_KEY
from edgejscc.imaging.tiling import Window
from edgejscc.link.frame import Frame, FrameLostError, Header, ReceivedFrame, ReceivedTile, Symbols
from edgejscc.link.puncturing import depuncture
from edgejscc.rate import validate_snr
from edgejscc.runtime.backends.base import Arrays
from edgejscc.runtime.band_groups import decode_groups, make_group_headers
from edgejscc.runtime.budget import count_network_symbols, validate_frame_cbr
from edgejscc.runtime.component import CodecComponent
from edgejscc.runtime.conditioning import limit_decoder_snr
from edgejscc.runtime.psnr_estimate import ESTIMATED_MSE, PsnrEstimator
from edgejscc.tasks.base import TileOutputs
from edgejscc.tasks.reconstruction.task import iterate_image_windows
from edgejscc.tasks.result import DecodeResult

# Noise at -60 dB SNR stays below this. Larger symbols would overflow inside the decoder.
MAX_AMPLITUDE = 1e4
Tiles = Iterable[Symbols | ReceivedTile]


def _validate_symbols(symbols: Symbols, expected_count: int) -> None:
    if not np.iscomplexobj(symbols):
        raise InputError(f"Symbols must be complex, not {symbols.dtype}.")
    if symbols.shape != (expected_count,):
        raise InputError(
            f"A tile needs a 1-D array of {expected_count} symbols, "
            f"not one of shape {symbols.shape}."
        )
    values = np.ascontiguousarray(symbols).view(symbols.real.dtype)
    if not max(values.max(initial=0), -values.min(initial=0)) <= MAX_AMPLITUDE:
        raise InputError(
            f"The symbols contain NaN, infinity or values over {MAX_AMPLITUDE:g}. "
            "Scale them to a signal power of 1, and set lost ones to 0."
        )


class Decoder(CodecComponent):
    """Decodes frames. It is thread-safe: concurrent calls are serialized tile by tile."""

    component = Component.DECODER

    def decode(self, frame: Frame, snr_db: float | None = None) -> Any:
        """Decode `frame`, and issue an `EdgeJsccWarning` if some of its tiles were lost.

        Args:
            frame: The header and the received symbols, at the transmitted scale.
            snr_db: The channel's SNR. The default is the SNR that the encoder assumed.

        Returns:
            An H x W x C image in the source's dtype, a `Classification` or `Detections`. Lost and
            masked samples of an image have the no-data value, or 0 without one.

        Raises:
            InputError: If the symbols are invalid, or the header does not match this decoder.
            FrameLostError: If every tile was lost.
        """
        result = self.decode_result(frame, snr_db)
        emit_warnings(result.warnings)
        return result.value

    def decode_result(self, frame: Frame, snr_db: float | None = None) -> DecodeResult[Any]:
        """Decode as `decode` does, but return the lost regions and the warnings with the value."""
        if not hasattr(frame, "header"):
            raise InputError(
                f"Decoding takes a Frame, not {type(frame).__name__}. For received symbols, use "
                "dataclasses.replace(frame, symbols=received)."
            )
        return self.decode_received(ReceivedFrame.from_frame(frame, snr_db))

    def decode_received(self, frame: ReceivedFrame) -> DecodeResult[Any]:
        """Decode a receiver's output in memory. Raises as `decode` does."""
        header, estimator = frame.header, PsnrEstimator(frame.header)
        result = self.task.assemble(header, estimator.track(self.run_tiles(header, frame.tiles)))
        return dataclasses.replace(result, estimated_psnr_db=estimator.compute_psnr())

    def decode_tiles(
        self, header: Header, tiles: Tiles, snr_db: float | None = None
    ) -> Iterator[tuple[Window, NDArray[Any]]]:
        """Decode an image lazily. The arguments are those of `run_tiles`.

        Yields:
            For each tile that is not lost, the (rows, columns) slices of the image that it fills,
            and their H x W x C pixels. Masked samples have the no-data value, or 0 without one.
        """
        return iterate_image_windows(header, self.run_tiles(header, tiles, snr_db))

    def run_tiles(self, header: Header, tiles: Tiles, snr_db: float | None = None) -> TileOutputs:
        """Validate `header`, and return an iterator that runs the graph on each received tile.

        Args:
            header: The frame's parameters.
            tiles: In row-major order, each a `ReceivedTile` or 1-D complex symbols, with the
                lengths `header.tile_symbol_counts`. If they end early, the rest are lost.
            snr_db: The SNR of bare arrays in `tiles`. The default is `header.snr_db`.

        Raises:
            InputError: If the header does not match this decoder, or a tile is invalid.
            FrameLostError: If the mask was lost, or, after the last tile, if every tile was lost.
        """
        self.validate_header(header)
        if header.mask is None and MASK_KEY in header.metadata:
            raise FrameLostError(
                "Cannot decode the frame: its band mapping or validity mask was not received, so "
                "its samples would be wrong."
            )
        snr_db = validate_snr(header.snr_db if snr_db is None else snr_db)
        received = (t if isinstance(t, ReceivedTile) else ReceivedTile(t, snr_db) for t in tiles)
        return self._run_received_tiles(header, received)

    def prepare(self, header: Header) -> None:
        """Compile the graph for frames like `header`, which would otherwise delay the first one."""
        if header.mapping:
            header = make_group_headers(header, self.manifest.bands)[0]
        tensors = {"code": self._allocate_code(header)}
        if self.manifest.model_info.variable_rate:
            from edgejscc.runtime.variable_rate import get_tile_format

            tile_format = get_tile_format(self.manifest, header)
            count = tile_format.min_symbol_count
            tensors |= tile_format.make_graph_inputs(tile_format.make_example(count), count, 0, 0)
        with self._lock:
            self._prepare_graph(tensors, header)

    def validate_header(self, header: Header) -> None:
        """Raise `InputError` unless this decoder supports the frame's pair id, rate and shape."""
        manifest, bands = self.manifest, header.shape[2]
        height, width = header.tiling.height, header.tiling.width
        if header.pair_id != manifest.pair_id:
            raise InputError(
                f"The frame is from pair {header.pair_id}, but {self.bundle.path} is pair "
                f"{manifest.pair_id}. Decode it with the bundle that encoded it."
            )
        validate_frame_cbr(manifest, header)
        # A datagram's header has only a placeholder until the metadata arrives.
        awaits_metadata = header.metadata.get(MASK_KEY, ()) is None
        if header.mapping and not self.task.preserves_shape:
            raise InputError(f"Invalid header: {manifest.model} takes no band mapping.")
        if self.task.preserves_shape and (header.mapping or awaits_metadata):
            bands = manifest.bands
        if header.symbol_counts and not manifest.model_info.variable_rate:
            raise InputError(f"Invalid header: {manifest.model} takes no symbol_counts.")
        if bands != manifest.bands or height % manifest.stride or width % manifest.stride:
            raise InputError(
                f"Invalid header: bands={bands}, tile={height}x{width}; expected "
                f"bands={manifest.bands} and tile dimensions divisible by stride={manifest.stride}."
            )
        if self.variant.tile not in (None, (height, width)):
            raise InputError(
                f"The frame has {height}x{width} tiles, which the fixed {self.variant.name} "
                "graph cannot take. Decode it with the onnxruntime or openvino backend."
            )

    def _run_received_tiles(self, header: Header, tiles: Iterable[ReceivedTile]) -> TileOutputs:
        is_variable_rate = self.manifest.model_info.variable_rate is not None
        run_tile = self._run_variable_rate_tile if is_variable_rate else self._run_fixed_rate_tile
        locations = header.tiling.tiles(*header.shape[:2])
        has_received_tile, failed_count = False, 0
        group_headers = make_group_headers(header, self.manifest.bands) if header.mapping else []
        for index, (location, tile) in enumerate(zip(locations, tiles, strict=False)):
            if tile.is_lost:
                continue
            _validate_symbols(tile.symbols, header.tile_symbol_counts[index])
            if group_headers:
                outputs = decode_groups(run_tile, header, group_headers, index, tile)
            else:
                outputs = run_tile(header, tile)
            if outputs is None:
                failed_count += 1
                continue
            has_received_tile = True
            yield location, outputs
        if failed_count and not has_received_tile:
            raise FrameLostError(
                f"The frame was lost: the side information of {failed_count} tile(s) failed its "
                f"checksum. It needs an effective SNR of {self.manifest.snr_db_range[0]:g} dB, "
                "and the frame's own header."
            )
        if not has_received_tile:
            raise FrameLostError(
                f"The frame was lost: none of its {header.tile_count} tile(s) was received. "
                "The SNR is too low, the channel fades too fast, or the samples end early."
            )

    def _run_fixed_rate_tile(self, header: Header, tile: ReceivedTile) -> Arrays:
        code = self._allocate_code(header)
        symbol_count = count_network_symbols(self.manifest, header)
        tile = depuncture(tile, symbol_count)
        code.reshape(-1)[: 2 * symbol_count].view(np.complex64)[:] = tile.symbols
        snr_db = limit_decoder_snr(self.manifest, header.snr_db, tile.snr_db)
        with self._lock:
            outputs = self._run_graph({"code": code}, header, self.manifest.clamp_snr(snr_db))
            return {name: array.copy() for name, array in outputs.items()}

    def _run_variable_rate_tile(self, header: Header, tile: ReceivedTile) -> Arrays | None:
        """Return None if the side information is lost, without which the code has no meaning."""
        # Imported here, so that fixed-rate models start without them.
        from edgejscc.runtime.variable_rate import unpack_tile
        from edgejscc.variable_rate.contrast import get_roi_contrast, scale_contrast
        from edgejscc.variable_rate.quality import MIN_MSE, estimate_mse
        from edgejscc.variable_rate.tiles import get_conditions

        if (unpacked := unpack_tile(self.manifest, header, tile.symbols)) is None:
            return None
        tile_format, (code, side_information) = unpacked
        band_means, roi_cells = np.asarray(side_information.band_means), side_information.roi_cells
        conditions = side_information, tile.symbols.size, header.snr_db, tile.snr_db
        if side_information.is_constant:
            shape = 1, header.shape[2], header.tiling.height, header.tiling.width
            image = np.full(shape, band_means[:, None, None], np.float32)
        else:
            inputs = {"code": code, **tile_format.make_graph_inputs(*conditions)}
            with self._lock:
                outputs = self._run_graph(inputs, header, tile.snr_db, tile_format.has_roi)
                image = outputs["image"].copy()
        if roi_cells is not None:
            contrast = get_roi_contrast(roi_cells)
            return {"image": scale_contrast(image, band_means, contrast, inverse=True)}
        if not (coefficients := self.manifest.psnr_coefficients):
            return {"image": image}
        mse = estimate_mse(coefficients, get_conditions(tile_format, *conditions))
        mse = MIN_MSE if side_information.is_constant else mse
        return {"image": image, ESTIMATED_MSE: np.array(mse)}

    def _allocate_code(self, header: Header) -> NDArray[np.float32]:
        tiling, stride = header.tiling, self.manifest.code_stride
        shape = 1, self.manifest.code_channels, tiling.height // stride, tiling.width // stride
        return np.zeros(shape, np.float32)
