"""Windowed reading and writing of georeferenced rasters, through GDAL."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError, import_optional, summarize_error
from edgejscc.files import atomic_path
from edgejscc.imaging.band_mapping import SAMPLE_TYPES
from edgejscc.imaging.io import find_gdal_driver
from edgejscc.imaging.masks import MaskArray, ValidityMask, get_nodata, iterate_strips
from edgejscc.imaging.rasters import validate_band_selection
from edgejscc.imaging.regions import Region, regions_to_json
from edgejscc.imaging.tiling import SCENE_TILE, Window

# GDAL's default cache is 5 % of the system memory, which a large scene would fill.
CACHE_BYTES = 16 * 2**20
MAX_CACHE_BYTES = 2**30
_BLOCK_SIZE = 256
# In base64. Matrix profiles take about a kilobyte, and the largest table profiles for RGB 80.
MAX_ICC_PROFILE_LENGTH = 2**17
LOST_REGIONS_TAG = "LOST_REGIONS"
ALPHA_NOTE = "Pixels with alpha 0 are masked. Other alpha values were not sent."
_BAND_FIELDS = ("descriptions", "scales", "offsets", "units")


@contextmanager
def _open_gdal_environment(error_prefix: str) -> Iterator[Any]:
    rasterio = import_optional("rasterio", "geo")
    environment = rasterio.Env(
        GDAL_CACHEMAX=CACHE_BYTES, GDAL_TIFF_INTERNAL_MASK=True, GDAL_DISABLE_READDIR_ON_OPEN=True
    )
    with environment, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        try:
            yield rasterio
        except rasterio.errors.RasterioError as error:
            raise InputError(
                f"{error_prefix}: {summarize_error(error.__cause__ or error)}"
            ) from error


class FileRaster:
    """A `Raster` over the selected bands of an open rasterio dataset.

    Attributes:
        max_value: The largest sample value of the file's bit depth.
        has_mask: Whether the file has a mask band, a no-data value, an alpha band or floats.
        changes: Notes on information in the file that is not read.
    """

    def __init__(self, dataset: Any, path: Path, bands: int, select: Sequence[int] | None) -> None:
        self._dataset = dataset
        self.changes: list[str] = []
        self.is_png = dataset.driver == "PNG"
        interpretations = [interpretation.name for interpretation in dataset.colorinterp]
        if "palette" in interpretations:
            raise InputError(f"{path} contains palette indices. Run gdal_translate -expand rgb.")
        if dataset.dtypes[0] not in SAMPLE_TYPES:
            raise InputError(
                f"{path} contains {dataset.dtypes[0]} samples. Convert them to real numbers, such "
                "as their amplitude."
            )
        if select:
            validate_band_selection(path, select, dataset.count)
        self._bands = list(select or dataset.indexes)
        # GDAL marks a fourth 8-bit band as alpha by default, so a four-band model still gets it.
        if not select and interpretations[-1] == "alpha" and dataset.count not in (1, bands):
            self._bands.pop()
            self.changes.append(ALPHA_NOTE)
        self.shape: tuple[int, ...] = (dataset.height, dataset.width, len(self._bands))
        self.dtype: np.dtype[Any] = np.dtype(dataset.dtypes[0])
        bits = dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8 * self.dtype.itemsize)
        self.max_value = 2 ** int(bits) - 1
        # GDAL's mask reflects only one of a mask band, no-data and alpha, and a file may have all.
        flags = [{flag.name for flag in dataset.mask_flag_enums[b - 1]} for b in self._bands]
        self._has_mask_band = any(names in (set(), {"per_dataset"}) for names in flags)
        self._has_mask_band |= {"per_dataset", "nodata"} <= flags[0]
        self._nodata = get_nodata({"raster": {"nodata": dataset.nodata}}, self.dtype)
        data_bands = self._bands if (dataset.count, self.dtype) == (4, np.uint8) else []
        self._alpha_bands = [
            band
            for band, interpretation in enumerate(interpretations, 1)
            if interpretation == "alpha" and band not in data_bands
        ]
        self._has_invalid_values = self._nodata is not None or self.dtype.kind == "f"
        self.has_mask = self._has_mask_band or self._has_invalid_values or bool(self._alpha_bands)

    def read_mask(self, window: Window) -> MaskArray:
        """Return a bool for each sample of `window`, False where the file marks it invalid."""
        spans = tuple(
            part.indices(length)[:2] for part, length in zip(window, self.shape[:2], strict=True)
        )
        valid = np.ones((self.shape[2], *(stop - start for start, stop in spans)), bool)
        if self._has_mask_band:
            valid &= self._dataset.read_masks(self._bands, window=spans) > 0
        if self._has_invalid_values:
            samples = self._dataset.read(self._bands, window=spans)
            for plane, values in zip(valid, samples, strict=True):
                if self._nodata is not None:
                    plane &= values != self._nodata
                if self.dtype.kind == "f":
                    plane &= np.isfinite(values)
        for band in self._alpha_bands:
            valid &= self._dataset.read(band, window=spans) > 0
        return valid.transpose(1, 2, 0)

    def __getitem__(self, window: tuple[slice, slice], /) -> NDArray[Any]:
        spans = [part.indices(length)[:2] for part, length in zip(window, self.shape, strict=False)]
        pixels = np.empty((*(stop - start for start, stop in spans), self.shape[2]), self.dtype)
        self._dataset.read(self._bands, window=tuple(spans), out=pixels.transpose(2, 0, 1))
        return pixels

    def read_metadata(self) -> dict[str, Any]:
        """Return JSON values: the georeferencing in `geo`, and band properties in `raster`."""
        dataset, geo = self._dataset, {}
        points, points_crs = dataset.gcps
        if crs := dataset.crs or points_crs:
            geo["crs"] = crs.to_wkt()
        if not dataset.transform.is_identity:
            geo["transform"] = list(dataset.transform)[:6]
        if points:
            geo["gcps"] = [[point.row, point.col, point.x, point.y, point.z] for point in points]
        if rpcs := dataset.tags(ns="RPC"):
            geo["rpcs"] = rpcs
        if geo:
            geo["area_or_point"] = dataset.tags().get("AREA_OR_POINT", "Area")
        raster: dict[str, Any] = {} if dataset.nodata is None else {"nodata": dataset.nodata}
        if raster and self.dtype.kind == "f":
            raster["nodata"] = repr(dataset.nodata)
        if self._has_mask_band:
            raster["mask_band"] = True
        profile = dataset.tags(ns="COLOR_PROFILE").get("SOURCE_ICC_PROFILE", "")
        if self._bands in ([1], [1, 2, 3]) and 0 < len(profile) <= MAX_ICC_PROFILE_LENGTH:
            raster["icc_profile"] = profile
        for name, default in zip(_BAND_FIELDS, (None, 1, 0, None), strict=True):
            values = [getattr(dataset, name)[band - 1] for band in self._bands]
            if any(value != default for value in values):
                raster[name] = values
        return {name: part for name, part in (("geo", geo), ("raster", raster)) if part}


def _check_mask_sidecars(path: Path) -> None:
    """GDAL opens a `.msk` file with any driver, including those that follow it to other files."""
    for sidecar in (Path(f"{path}.msk"), Path(f"{path}.MSK")):
        if sidecar.is_file():
            with sidecar.open("rb") as file:
                if file.read(4) not in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
                    raise InputError(
                        f"The mask file {sidecar} is not a TIFF. Replace or remove it."
                    )


@contextmanager
def open_raster(path: Path, bands: int, select: Sequence[int] | None) -> Iterator[FileRaster]:
    """Open a TIFF, PNG or JPEG 2000 file for windowed reads.

    Args:
        path: The file.
        bands: The model's band count. An alpha band is a mask, unless the model needs it.
        select: The 1-based indices of the bands to read, or None for all.

    Raises:
        InputError: If the file is unreadable, or its samples are complex or palette indices.
    """
    _check_mask_sidecars(path.resolve())
    # A named driver and an absolute path keep GDAL from following a file to others, or to a URL.
    driver = find_gdal_driver(path) or "GTiff"
    with (
        _open_gdal_environment(f"Cannot read {path}") as rasterio,
        rasterio.open(path.resolve(), driver=driver) as dataset,
    ):
        raster = FileRaster(dataset, path, bands, select)
        # A TIFF strip spans the full width. Unless cached, it is decompressed for every tile.
        rows, columns = dataset.block_shapes[0]
        strip_bytes = (SCENE_TILE + 2 * rows) * columns * dataset.count * raster.dtype.itemsize
        with rasterio.Env(GDAL_CACHEMAX=min(CACHE_BYTES + strip_bytes, MAX_CACHE_BYTES)):
            yield raster


def write_geotiff(
    path: Path,
    shape: tuple[int, int, int],
    dtype: np.dtype[Any],
    metadata: dict[str, Any],
    windows: Iterable[tuple[tuple[slice, slice], NDArray[Any]]],
    get_lost_regions: Callable[[], Sequence[Region]] = tuple,
) -> None:
    """Atomically write a tiled, uncompressed GeoTIFF.

    Lost and invalid samples hold the no-data value or NaN, or else a mask band marks them.

    Args:
        path: The output file.
        shape: The height, width and band count.
        dtype: The sample type.
        metadata: The frame's metadata, with the georeferencing and the validity mask.
        windows: Row and column slices, each with its H x W x C pixels.
        get_lost_regions: Called after the last window, to get the regions to mark as lost.
    """
    height, width, bands = shape
    stored_dtype = np.float32 if dtype == np.float16 else dtype
    layout = {
        "height": height,
        "width": width,
        "count": bands,
        "dtype": stored_dtype,
        "sparse_ok": True,
    }
    if max(height, width) > _BLOCK_SIZE:
        layout |= {"tiled": True, "blockxsize": _BLOCK_SIZE, "blockysize": _BLOCK_SIZE}
    colors = "rgb" if bands == 3 else "minisblack"
    error_prefix = f"Cannot write {path} (is the disk full?)"
    with atomic_path(path) as temporary_path, _open_gdal_environment(error_prefix) as rasterio:
        with rasterio.open(
            temporary_path.resolve(), "w", "GTiff", photometric=colors, **layout
        ) as file:
            try:
                _write_metadata(rasterio, file, metadata.get("geo", {}), metadata.get("raster", {}))
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
                cause = summarize_error(error)
                raise InputError(f"The frame's georeferencing is corrupt: {cause}.") from error
            for (rows, columns), pixels in windows:
                window = (rows.start, rows.stop), (columns.start, columns.stop)
                file.write(pixels.transpose(2, 0, 1), window=window)
            if lost_regions := get_lost_regions():
                file.update_tags(**{LOST_REGIONS_TAG: json.dumps(regions_to_json(lost_regions))})
            mask = ValidityMask.from_metadata(shape, metadata) or ValidityMask(shape)
            uses_nan = dtype.kind == "f" and not metadata.get("raster", {}).get("mask_band")
            has_fill_value = uses_nan or get_nodata(metadata, dtype) is not None
            if uses_nan and get_nodata(metadata, dtype) is None:
                _write_nan(file, lost_regions)
            if (lost_regions or mask.strips) and not has_fill_value:
                _write_mask_band(file, mask, lost_regions)
        _check_free_space(temporary_path)


def encode_image(samples: NDArray[Any], suffix: str, icc_profile: str) -> bytes:
    """Return H x W x C `samples` as a lossless ".png" or ".jp2" file. An even C includes alpha.

    `icc_profile` is in base64, or empty. Only PNG stores it.
    """
    height, width, bands = samples.shape
    options = {"driver": "PNG"} | ({"source_icc_profile": icc_profile} if icc_profile else {})
    if suffix == ".jp2":
        options = {"driver": "JP2OpenJPEG", "codec": "JP2", "reversible": "YES", "quality": "100"}
        options["alpha"] = "YES" if bands in (2, 4) else "NO"
    layout = {"height": height, "width": width, "count": bands, "dtype": samples.dtype}
    with (
        _open_gdal_environment(f"Cannot write {suffix}") as rasterio,
        rasterio.MemoryFile() as memory,
    ):
        with memory.open(**layout, **options) as file:
            file.write(samples.transpose(2, 0, 1))
        return bytes(memory.read())


def _write_nan(file: Any, regions: Sequence[Region]) -> None:
    for left, top, right, bottom in regions:
        row = np.full((file.count, 1, right - left), np.nan, file.dtypes[0])
        for index in range(top, bottom):
            file.write(row, window=((index, index + 1), (left, right)))


def _write_mask_band(file: Any, mask: ValidityMask, lost_regions: Sequence[Region]) -> None:
    for rows, columns in iterate_strips(mask.shape):
        valid = mask.read((rows, columns)).all(axis=2)
        for left, top, right, bottom in lost_regions:
            valid[max(0, top - rows.start) : max(0, bottom - rows.start), left:right] = False
        file.write_mask(valid, window=((rows.start, rows.stop), (0, columns.stop)))


def _check_free_space(path: Path) -> None:
    """Raise `OSError` if the disk is full. GDAL only logs a write that fails on close."""
    size = path.stat().st_size
    with path.open("ab") as file:
        file.write(bytes(2**16))
    os.truncate(path, size)


def _write_metadata(rasterio: Any, file: Any, geo: dict[str, Any], raster: dict[str, Any]) -> None:
    # Parse only WKT: GDAL would open other received text as a file path or URL.
    crs = rasterio.crs.CRS.from_wkt(geo["crs"]) if "crs" in geo else rasterio.crs.CRS()
    # GDAL gives control points in the area convention, and would shift them on writing as "Point".
    if "area_or_point" in geo and "gcps" not in geo:
        file.update_tags(AREA_OR_POINT="Point" if geo["area_or_point"] == "Point" else "Area")
    if "gcps" in geo:
        points = (rasterio.control.GroundControlPoint(*map(float, p)) for p in geo["gcps"])
        file.gcps = (list(points), crs)
    elif crs:
        file.crs = crs
    if "transform" in geo:
        file.transform = rasterio.Affine(*map(float, geo["transform"]))
    if "icc_profile" in raster:
        file.update_tags(ns="COLOR_PROFILE", SOURCE_ICC_PROFILE=raster["icc_profile"])
    if "rpcs" in geo:
        file.update_tags(ns="RPC", **geo["rpcs"])
    if "nodata" in raster:
        file.nodata = float(raster["nodata"])
    for name in _BAND_FIELDS:
        if name in raster:
            setattr(file, name, raster[name])
