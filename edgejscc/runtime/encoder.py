"""The onboard `Encoder`, which converts images to frames."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.enums import Component
from edgejscc.errors import EdgeJsccError, InputError, emit_warnings
from edgejscc.imaging.adaptation import adapt_scene
from edgejscc.imaging.band_mapping import MAPPING_KEY, SAMPLE_TYPES
from edgejscc.imaging.masks import MaskArray, ValidityMask, get_nodata
from edgejscc.imaging.pixels import to_planar
from edgejscc.imaging.rasters import Raster, Scene
from edgejscc.imaging.roi import validate_roi
from edgejscc.link.frame import Frame, Header, Symbols
from edgejscc.link.puncturing import puncture
from edgejscc.rate import Ratio
from edgejscc.runtime import variable_rate
from edgejscc.runtime.band_groups import split_groups
from edgejscc.runtime.budget import count_network_symbols, get_budget_notes
from edgejscc.runtime.component import DEFAULT_SNR_DB, CodecComponent
from edgejscc.runtime.conditioning import get_clamp_notes
from edgejscc.variable_rate.encoder_map import read_rate_map
from edgejscc.variable_rate.packing import TileFormat
from edgejscc.variable_rate.side_information import SideInformation
from edgejscc.variable_rate.tiles import TileAllocator


def _resolve_mask(
    image: NDArray[Any], mask: NDArray[Any] | None, metadata: dict[str, Any]
) -> MaskArray | None:
    """Combine `mask`, that of a NumPy masked array, and that in `metadata` or its no-data value."""
    masks = []
    if mask is not None:
        mask = np.asarray(mask)
        if mask.shape not in (image.shape[:2], (*image.shape[:2], 1), image.shape):
            raise InputError(
                f"mask has shape {mask.shape}, expected {image.shape[:2]} or {image.shape}."
            )
        masks.append(np.atleast_3d(mask != 0))
    if hasattr(image, "mask"):
        masks.append(~np.ma.getmaskarray(image))
    if image.dtype.kind == "f":
        masks.append(np.isfinite(np.asarray(image)))
    if encoded_mask := ValidityMask.from_metadata(image.shape, metadata):
        masks.append(encoded_mask.read())
    elif (nodata := get_nodata(metadata, image.dtype)) is not None:
        masks.append(np.asarray(image) != nodata)
    return functools.reduce(np.logical_and, masks) if masks else None


def _pad_tile(samples: NDArray[Any], header: Header) -> NDArray[Any]:
    """Repeat the last row and column of H x W x C `samples`, up to the size of a tile."""
    padding = (header.tiling.height - samples.shape[0], header.tiling.width - samples.shape[1], 0)
    return np.pad(samples, [(0, length) for length in padding], "edge") if any(padding) else samples


def _measure_tiles(
    image: Raster, header: Header, tile_format: TileFormat, roi: Raster | None
) -> Iterator[tuple[NDArray[Any], TileAllocator]]:
    """Yield each tile's padded pixels, and their allocator."""
    for rows, columns in header.tiling.tiles(*header.shape[:2]):
        window, mask = (rows.source, columns.source), header.mask
        pixels = _pad_tile(image[window], header)
        valid = _pad_tile(mask.read(window), header) if mask and mask.strips else None
        marked = None if roi is None else _pad_tile(np.atleast_3d(roi[window] != 0), header)
        yield pixels, TileAllocator(tile_format, pixels, header.white_level, valid, marked)


class Encoder(CodecComponent):
    """Encodes images. It is thread-safe: concurrent calls are serialized tile by tile."""

    component = Component.ENCODER

    def encode(
        self,
        image: NDArray[Any],
        snr_db: float = DEFAULT_SNR_DB,
        cbr: Ratio | None = None,
        white_level: int | None = None,
        metadata: dict[str, Any] | None = None,
        mask: NDArray[Any] | None = None,
        *,
        roi: NDArray[Any] | None = None,
        target_psnr: float | None = None,
        warn: bool = True,
    ) -> Frame:
        """Encode `image` to a frame.

        Args:
            image: H x W x C integers or floats. NaN, infinity and the masked samples of a masked
                array are invalid. A three-band image codec takes any C, and a task model also 1.
            snr_db: The channel SNR to assume, which is clamped to the trained range.
            cbr: Complex symbols per source value, such as "1/6". The default is the bundle's.
            white_level: The sample value that is normalized to 1. The default is 255 for uint8,
                and for uint16 that of the model's training data. Without one, the image's own
                range is used.
            metadata: JSON values for the header. A mask or no-data value marks invalid samples.
            mask: H x W or H x W x C, and 0 or False at invalid samples, which are not transmitted.
            roi: H x W, and nonzero in a region of interest, which gets more of the symbols.
            target_psnr: Replaces `cbr`: the lowest rate is used whose estimated PSNR at `snr_db`
                reaches this many dB. Like `roi`, it needs a model such as starjscc-adaptive.
            warn: Whether a clamped SNR, puncturing or a raised CBR issues an `EdgeJsccWarning`.

        Returns:
            The header, and complex64 symbols with a mean power of 1 in each tile.

        Raises:
            InputError: If an argument is invalid, `cbr` is outside the trained range or too low
                for the side information, or no rate reaches `target_psnr`.
        """
        scene = self.make_scene(image, white_level, metadata, mask)
        roi = None if roi is None else np.asarray(roi)
        header, tiles = self.stream(scene, snr_db, cbr, roi=roi, target_psnr=target_psnr)
        if warn:
            emit_warnings(get_clamp_notes(self.manifest, self.component, float(snr_db)))
            emit_warnings(get_budget_notes(self.manifest, header))
        if header.tile_count == 1:
            return Frame(header, next(tiles))
        frame = Frame(header, np.empty(header.symbol_count, np.complex64))
        for view, tile_symbols in zip(frame.split_tiles(), tiles, strict=True):
            view[:] = tile_symbols
        return frame

    def make_scene(
        self,
        image: NDArray[Any],
        white_level: int | None = None,
        metadata: dict[str, Any] | None = None,
        mask: NDArray[Any] | None = None,
    ) -> Scene:
        """Return the array `image` as a scene for `stream`. The arguments are as for `encode`."""
        image, metadata = np.asanyarray(image), metadata or {}
        if image.dtype.name not in SAMPLE_TYPES or image.ndim != 3 or not image.shape[2]:
            raise InputError(
                "The image must be an H x W x C array of integers or floats, "
                f"not {image.dtype} of shape {image.shape}."
            )
        scene = Scene(np.asarray(image), metadata=metadata)
        if (valid := _resolve_mask(image, mask, metadata)) is not None:
            scene.read_mask = valid.__getitem__
        white_level = None if white_level is None else int(white_level)
        trained_level, is_codec = self.manifest.model_info.white_level, self.task.preserves_shape
        return adapt_scene(scene, self.manifest.bands, white_level, trained_level, is_codec)

    def stream(
        self,
        scene: Scene,
        snr_db: float = DEFAULT_SNR_DB,
        cbr: Ratio | None = None,
        *,
        roi: Raster | None = None,
        target_psnr: float | None = None,
        symbol_counts: tuple[int, ...] | None = None,
    ) -> tuple[Header, Iterator[Symbols]]:
        """Return the header of `scene`, and an iterator that encodes it one tile at a time.

        `scene` comes from `open_source`, and the other arguments are as for `encode`. A classifier
        or a detector reads the complete scene immediately. A model with an allocation rule reads
        each tile once more beforehand, to divide the budget, unless `symbol_counts` gives the
        `Header.symbol_counts` that the receiver expects.
        """
        manifest = self.manifest
        self._check_shape(scene.shape, MAPPING_KEY in scene.metadata)
        variable_rate.validate_rate_options(manifest, cbr is not None, roi is not None, target_psnr)
        if roi is not None:
            validate_roi(roi, scene.shape)
        scene = self.task.prepare_input(scene)
        bits, metadata = 8 if scene.dtype == np.uint8 else 16, scene.build_frame_metadata()
        cbr = cbr if target_psnr is None else manifest.cbr_range[1]
        header = self.make_header(scene.shape, snr_db, cbr, bits, scene.white_level, metadata)
        if variable_rate.has_allocation_rule(manifest):
            header = dataclasses.replace(header, symbol_counts=symbol_counts or ())
            tile_format = variable_rate.get_tile_format(manifest, header, roi is not None)
            variable_rate.validate_budget(manifest, header, tile_format)
            run_count = header.tile_count * header.group_count
            if target_psnr is not None or (run_count > 1 and symbol_counts is None):
                groups = split_groups(scene, header, manifest.bands, with_mask=True)
                tiles = zip(*(_measure_tiles(*g, tile_format, roi) for g in groups), strict=True)
                allocators = (pair[1] for pair in itertools.chain.from_iterable(tiles))
                header = variable_rate.plan_frame(
                    manifest, header, tile_format, allocators, target_psnr
                )
        elif manifest.model_info.selects_own_rate:
            return self._encode_at_own_rate(scene, header)
        return header, self.encode_tiles(scene, header, roi)

    def encode_tiles(
        self, image: Raster, header: Header, roi: Raster | None = None
    ) -> Iterator[Symbols]:
        """Yield each tile's symbols, complex64, with the lengths `header.tile_symbol_counts`.

        Args:
            image: An array or raster of `header.shape`, which is read one tile at a time.
            header: From `make_header` or `stream`.
            roi: As for `stream`.
        """
        is_allocated = variable_rate.has_allocation_rule(self.manifest)
        if header.mapping:
            groups = split_groups(image, header, self.manifest.bands, is_allocated)
            return map(
                np.concatenate, zip(*(self.encode_tiles(*g, roi) for g in groups), strict=True)
            )
        if is_allocated:
            return self._encode_allocated_tiles(image, header, roi)
        if self.manifest.model_info.selects_own_rate:
            actual, tiles = self._encode_at_own_rate(image, header)
            if actual.tile_symbol_counts != header.tile_symbol_counts:
                raise InputError(
                    f"The model selects CBR {actual.cbr}. Use `stream` for the header."
                )
            return tiles
        return self._encode_fixed_rate_tiles(image, header)

    def encode_with_side_information(
        self,
        pixels: NDArray[Any],
        header: Header,
        tile_format: TileFormat,
        side_information: SideInformation,
        symbol_count: int,
    ) -> Symbols:
        """Return the `symbol_count` symbols of one tile whose rate map is already allocated.

        `pixels` is H x W x C in `header.dtype`, or 1 x C x H x W float32 in 0..1.
        """
        use_floats = pixels.dtype == np.float32
        inputs: dict[str, NDArray[Any]] = tile_format.make_graph_inputs(
            side_information, symbol_count, header.snr_db, header.snr_db
        )
        inputs["image"] = pixels if use_floats else self._make_image_input(pixels, header)
        with self._lock:
            code = self._run_graph(inputs, header, header.snr_db, use_floats)["code"]
            self._require_finite(code)
            return tile_format.pack(code, side_information, symbol_count)

    def _encode_allocated_tiles(
        self, image: Raster, header: Header, roi: Raster | None
    ) -> Iterator[Symbols]:
        tile_format = variable_rate.get_tile_format(self.manifest, header, roi is not None)
        variable_rate.validate_budget(self.manifest, header, tile_format)
        tiles = _measure_tiles(image, header, tile_format, roi)
        for (pixels, allocator), count in zip(tiles, header.tile_symbol_counts, strict=True):
            source = pixels if allocator.scaled_image is None else allocator.scaled_image
            yield self.encode_with_side_information(
                source, header, tile_format, allocator.allocate(count), count
            )

    def _encode_at_own_rate(
        self, image: Raster, header: Header
    ) -> tuple[Header, Iterator[Symbols]]:
        """Encode all tiles immediately, since the header states their lengths and their CBR."""
        if header.mapping:
            raise InputError(
                f"{self.manifest.model} selects its own rate, and supports no band mapping. "
                f"Convert the image to {self.manifest.bands} bands of unsigned integers."
            )
        tile_format, tiles = variable_rate.get_tile_format(self.manifest, header), []
        for rows, columns in header.tiling.tiles(*header.shape[:2]):
            pixels = _pad_tile(image[rows.source, columns.source], header)
            tensor = self._make_image_input(pixels, header)
            with self._lock:
                code = self._run_graph({"image": tensor}, header, header.snr_db)["code"]
                self._require_finite(code)
                tiles.append(tile_format.pack(code, *read_rate_map(tile_format, code)))
        counts = tuple(map(len, tiles))
        cbr = Fraction(sum(counts), math.prod(header.shape))
        counts = counts if len(counts) > 1 else ()
        return dataclasses.replace(header, cbr=cbr, symbol_counts=counts), iter(tiles)

    def _encode_fixed_rate_tiles(self, image: Raster, header: Header) -> Iterator[Symbols]:
        symbol_count = count_network_symbols(self.manifest, header)
        for rows, columns in header.tiling.tiles(*header.shape[:2]):
            pixels = _pad_tile(image[rows.source, columns.source], header)
            tensor = self._make_image_input(pixels, header)
            with self._lock:
                code = self._run_graph({"image": tensor}, header, header.snr_db)["code"]
                values = code.reshape(-1)[: 2 * symbol_count].astype(np.float32)
            self._require_finite(values)
            yield puncture(values.view(np.complex64), header.symbols_per_tile)

    def _make_image_input(self, pixels: NDArray[Any], header: Header) -> NDArray[Any]:
        if self._packs_pixels(header):
            return np.ascontiguousarray(pixels)[None]
        return to_planar(pixels, header.white_level)

    def _require_finite(self, code: NDArray[Any]) -> None:
        if not np.isfinite(code).all():
            raise EdgeJsccError(f"{self.route} overflowed on this image. Use `precision=fp32`.")
