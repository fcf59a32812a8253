"""The reconstruction task: blending decoded tiles, and writing and scoring images."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import cycle, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.enums import TaskType
from edgejscc.errors import InputError, summarize_error
from edgejscc.imaging.band_mapping import MAX_LEVEL, BandMapping
from edgejscc.imaging.blending import blend_tiles
from edgejscc.imaging.deep_images import DeepImage, can_store_samples, write_deep_image
from edgejscc.imaging.io import IMAGE_SUFFIXES, TIFF_SUFFIXES, find_images, write_image
from edgejscc.imaging.masks import apply_mask, get_fill_value, get_nodata
from edgejscc.imaging.metrics import compute_psnr, compute_ssim
from edgejscc.imaging.patterns import SAMPLE_PHOTOS, load_sample_photo
from edgejscc.imaging.pixels import from_planar, to_8_bits
from edgejscc.imaging.rasters import (
    GRAY_KEY,
    MAX_VALUE_KEY,
    Raster,
    SourceImage,
    check_fits_in_memory,
)
from edgejscc.imaging.tiling import Window
from edgejscc.imaging.transparency import ALPHA_SUFFIXES, select_background
from edgejscc.link.frame import Header
from edgejscc.tasks.base import Arrays, DatasetItem, Sample, Task, Thumbnail, TileOutputs
from edgejscc.tasks.reconstruction import metric
from edgejscc.tasks.result import DecodeResult, LossTracker, WrittenResult, describe_loss

if TYPE_CHECKING:
    from edgejscc.training.objective import Objective

# Larger images default to GeoTIFF, which is written tile by tile.
MAX_PLAIN_IMAGE_PIXELS = 2**24
# The key of a tile's H x W x C samples in the image's own type, which replace the graph's `image`.
RESTORED_SAMPLES = "samples"
# At the lowest CBR, a smaller crop has too few symbols for its side information.
_MIN_VARIABLE_RATE_CROP = (128, 160)


class ReconstructionTask(Task[NDArray[Any]]):
    """Decodes to an H x W x C image with the dtype of its source."""

    task_type = TaskType.RECONSTRUCTION
    preserves_shape = True
    metric_columns = metric.METRICS
    default_snrs_db = (1.0, 4.0, 7.0, 10.0, 13.0)
    default_cbrs = (Fraction(1, 12), Fraction(1, 6))
    unit = "dB"
    default_max_drop = 0.1
    max_gate_samples = 8

    def assemble(self, header: Header, tiles: TileOutputs) -> DecodeResult[NDArray[Any]]:
        """Blend the tiles. Lost and masked samples get `get_fill_value`."""
        windows = iterate_image_windows(header, tiles)
        if header.tile_count == 1:
            _, pixels = next(windows)
            return DecodeResult(np.ascontiguousarray(pixels), header)
        image = np.zeros(header.shape, header.dtype)
        tracker = LossTracker(header, header.tiling.overlap)
        for window, pixels in tracker.track(windows):
            image[window] = pixels
        lost_regions = tracker.get_lost_regions()
        nodata = get_nodata(header.metadata, header.dtype)
        for region in lost_regions:
            image[region.window] = get_fill_value(nodata, header.dtype)
        return DecodeResult(image, header, lost_regions)

    def get_default_suffix(self, header: Header) -> str:
        is_deep_png = MAX_VALUE_KEY in header.metadata and header.shape[2] in (1, 3)
        return (
            ".png"
            if _is_plain_image(header) or (is_deep_png and _keeps_depth(".png", header))
            else ".tif"
        )

    def validate_suffix(self, suffix: str, has_source: bool = False) -> None:
        if suffix.lower() not in IMAGE_SUFFIXES:
            raise InputError(
                f"{self.manifest.model} decodes to an image. Write it as .png or .tif."
            )

    def write_tiles(
        self,
        path: Path,
        header: Header,
        tiles: TileOutputs,
        source: NDArray[Any] | None = None,
        use_prefetch: bool = False,
    ) -> WrittenResult:
        """Stream a GeoTIFF tile by tile. Other formats are assembled in memory."""
        self.validate_suffix(path.suffix)
        if not _uses_geotiff(path, header):
            check_fits_in_memory(header.shape, "Write it as .tif.")
            return super().write_tiles(path, header, tiles)
        from edgejscc.concurrency import prefetch
        from edgejscc.imaging.geotiff import write_geotiff

        tracker = LossTracker(header, header.tiling.overlap)
        layout = header.shape, header.dtype, header.metadata
        with prefetch(iterate_image_windows(header, tiles), use_prefetch) as windows:
            write_geotiff(path, *layout, tracker.track(windows), tracker.get_lost_regions)
        lost_regions = tracker.get_lost_regions()
        return WrittenResult(lost_regions, describe_loss(header, lost_regions))

    def write_result(
        self, path: Path, result: DecodeResult[NDArray[Any]], source: NDArray[Any] | None = None
    ) -> list[str]:
        header = result.header
        if not _uses_geotiff(path, header):
            write = _write_deep_image if _keeps_depth(path.suffix, header) else _write_plain_image
            return write(path, result)
        from edgejscc.imaging.geotiff import write_geotiff

        window = slice(0, header.shape[0]), slice(0, header.shape[1])
        layout = header.shape, header.dtype, header.metadata
        write_geotiff(path, *layout, [(window, result.value)], lambda: result.lost_regions)
        return []

    def describe_result(self, value: NDArray[Any], source: SourceImage) -> dict[str, Any]:
        """Return `psnr_db` and `ssim` over the valid samples. Lost samples are scored as black.

        Unless the image has plain 8-bit samples, `compute_sample_errors` adds its fields.
        """
        valid = source.get_valid_mask()
        if valid is not None and not valid.any():
            return {"psnr_db": None, "ssim": None}
        mapping = BandMapping.from_metadata(value.shape[2], source.metadata)
        nodata = get_nodata(source.metadata, value.dtype)
        if nodata is not None or value.dtype.kind == "f":
            # `apply_mask` keeps received, valid samples from taking the no-data value.
            black = value.dtype.type(mapping.value_range[0] if mapping else 0)
            is_missing = np.isnan(value) if nodata is None else value == nodata
            value = np.where(is_missing, black, value)
        arguments = *metric.normalize_pair(source, value), valid
        scores = {"psnr_db": compute_psnr(*arguments), "ssim": compute_ssim(*arguments)}
        if mapping is None and (value.dtype, source.white_level) == (np.uint8, 255):
            return scores
        value_range = list(mapping.value_range if mapping else (0, source.white_level))
        errors = metric.compute_sample_errors(source.pixels, value, valid)
        return scores | errors | {"value_range": value_range}

    def list_dataset(self, data: Path) -> tuple[list[DatasetItem], list[str]]:
        return [DatasetItem(path) for path in find_images(data)], []

    def create_metric(self) -> metric.ImageQualityMetric:
        return metric.ImageQualityMetric()

    def render_thumbnail(self, source: SourceImage, value: NDArray[Any] | None) -> Thumbnail:
        return metric.render_thumbnail(source, value)

    def load_calibration_samples(
        self, files: Sequence[Path] | None, size: tuple[int, int]
    ) -> list[Sample]:
        min_size = self.manifest.fixed_size
        if self.manifest.model_info.variable_rate:
            min_size = min_size or _MIN_VARIABLE_RATE_CROP
            size = max(size[0], min_size[0]), max(size[1], min_size[1])
        if files is None:
            bands = np.arange(self.manifest.bands) % 3
            photos = map(load_sample_photo, SAMPLE_PHOTOS)
            crops = [_crop_center(photo, size)[..., bands] for photo in photos]
        else:
            crops = [self._read_crop(path, size) for path in files]
        return [Sample.from_pixels(crop).pad_to(min_size) for crop in crops]

    def _read_crop(self, path: Path, size: tuple[int, int]) -> NDArray[np.uint8]:
        with self._open_scene(path) as scene:
            return to_8_bits(select_typical_crop(scene, size), scene.white_level)

    def make_stress_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return eight saturated copies, with mean colors near the corners of the RGB cube."""
        stress_samples = []
        for corner_index, sample in zip(range(8), cycle(samples)):
            image = sample.source.pixels.astype(np.float32)
            is_band_bright = (corner_index >> (np.arange(image.shape[2]) % 3)) & 1
            mean_color = 20 + 215 * is_band_bright
            tinted = mean_color + 0.5 * (image - image.mean(axis=(0, 1)))
            stress_samples.append(Sample.from_pixels(tinted.clip(0, 255).round().astype(np.uint8)))
        return stress_samples

    def create_gate_metric(self, samples: Sequence[Sample]) -> metric.PsnrMetric:
        return metric.PsnrMetric()

    @staticmethod
    def get_objective_class() -> type[Objective]:
        from edgejscc.tasks.reconstruction.training import ReconstructionObjective

        return ReconstructionObjective


def iterate_image_windows(
    header: Header, tiles: TileOutputs
) -> Iterator[tuple[Window, NDArray[Any]]]:
    """Yield the image's (rows, columns) that each received tile fills, and their blended pixels.

    The pixels are H x W x C in `header.dtype`. Masked samples get `get_fill_value`.
    """

    def convert_to_pixels(outputs: Arrays) -> NDArray[Any]:
        if RESTORED_SAMPLES in outputs:
            return outputs[RESTORED_SAMPLES]
        # A backend with packed pixels returns 1 x H x W x C uint8; the others, planar floats.
        if (tensor := outputs["image"]).dtype == np.uint8:
            return tensor[0]
        return from_planar(tensor, header.white_level, header.dtype)

    pixel_tiles = ((tile, convert_to_pixels(outputs)) for tile, outputs in tiles)
    nodata = get_nodata(header.metadata, header.dtype)
    max_value = header.mapping.value_range[1] if header.mapping else header.white_level
    for window, pixels in blend_tiles(pixel_tiles, header.shape, header.tiling.overlap):
        if header.metadata.get(GRAY_KEY):
            pixels[:] = np.rint(pixels.mean(axis=2, dtype=np.float32, keepdims=True))
        if header.mask:
            apply_mask(pixels, header.mask.read(window), nodata, max_value)
        yield window, pixels


def select_typical_crop(image: Raster, size: tuple[int, int]) -> NDArray[Any]:
    """Return the (H, W) `size` crop, of a 3 x 3 grid, whose gradient energy is nearest the mean.

    A smooth crop such as sky decodes 15 dB better than its image, and so overstates the effect of
    quantization noise.
    """
    margins = (max(0, image.shape[axis] - size[axis]) for axis in (0, 1))
    offsets = product(*({margin * sixths // 6 for sixths in (1, 3, 5)} for margin in margins))
    crops = [image[top : top + size[0], left : left + size[1]] for top, left in sorted(offsets)]
    energies = np.array([np.square(np.diff(c.astype(np.float32), axis=1)).sum() for c in crops])
    return crops[int(np.abs(energies - energies.mean()).argmin())].copy()


def _crop_center(image: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    top, left = (max(0, (image.shape[axis] - size[axis]) // 2) for axis in (0, 1))
    return image[top : top + size[0], left : left + size[1]].copy()


def _is_plain_image(header: Header) -> bool:
    """Return whether a PNG holds all of the frame's image, within a modest amount of memory."""
    height, width, bands = header.shape
    return (
        bands in (1, 3)
        and (header.bits, header.white_level) == (8, 255)
        and not header.metadata.keys() & {"geo", "raster"}
        and height * width <= MAX_PLAIN_IMAGE_PIXELS
    )


def _keeps_depth(suffix: str, header: Header) -> bool:
    """Return whether a file with `suffix` gets the frame's samples. A white level gives 8 bits."""
    has_own_range = header.mapping is not None and header.mapping.white_level is None
    return has_own_range and can_store_samples(suffix, header.dtype)


def _uses_geotiff(path: Path, header: Header) -> bool:
    """Return whether GDAL must write `path`. Raise if its format cannot hold the bands."""
    if path.suffix.lower() in TIFF_SUFFIXES:
        return not _is_plain_image(header)
    if header.shape[2] not in (1, 3):
        raise InputError(f"{path.name} cannot hold {header.shape[2]} bands. Write it as .tif.")
    return False


def _write_deep_image(path: Path, result: DecodeResult[NDArray[Any]]) -> list[str]:
    """Write the samples unchanged, and return a note on what the format omits."""
    header, metadata = result.header, result.header.metadata
    valid = result.get_valid_mask() if result.lost_regions or header.mask_symbol_count else None
    try:
        max_value = min(int(metadata.get(MAX_VALUE_KEY, MAX_LEVEL)), MAX_LEVEL)
        profile = base64.b64decode(metadata.get("raster", {}).get("icc_profile", ""))
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"The frame's metadata is corrupt: {summarize_error(error)}.") from error
    write_deep_image(path, DeepImage(result.value, valid, max_value, profile))
    omissions = {
        "georeferencing": "geo" in metadata,
        "mask of lost and invalid pixels": valid is not None
        and path.suffix.lower() not in ALPHA_SUFFIXES,
    }
    names = " and ".join(name for name, is_omitted in omissions.items() if is_omitted)
    return [f"{path.name} has no {names}, which a .tif would keep."] if names else []


def _write_plain_image(path: Path, result: DecodeResult[NDArray[Any]]) -> list[str]:
    """Write an 8-bit image, and return a note on what its format omits."""
    header, supports_alpha = result.header, path.suffix.lower() in ALPHA_SUFFIXES
    if header.mapping:
        pixels = to_8_bits(header.mapping.convert_to_levels(result.value), MAX_LEVEL)
    else:
        pixels = to_8_bits(result.value, header.white_level)
    bands = slice(1 if header.metadata.get(GRAY_KEY) else None)
    pixels = pixels[..., bands]
    needs_alpha = bool(result.lost_regions or header.mask_symbol_count)
    if needs_alpha:
        valid = result.get_valid_mask()[..., bands]
        pixels = np.where(valid, pixels, np.uint8(select_background(pixels, valid)))
        for region in result.lost_regions:
            pixels[region.window] = 0
        if supports_alpha:
            pixels = np.dstack([pixels, valid.all(axis=2) * np.uint8(255)])
    write_image(path, pixels)
    omissions = {
        "sample values": header.white_level != 255,
        "georeferencing": "geo" in header.metadata,
        "mask of lost and invalid pixels": needs_alpha and not supports_alpha,
    }
    names = " and ".join(name for name, is_omitted in omissions.items() if is_omitted)
    return [f"{path.name} is a plain 8-bit image. A .tif would keep the {names}."] if names else []
