"""Fits a scene's band count and sample type to a model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError
from edgejscc.imaging.band_mapping import (
    GROUP_SIZE,
    MAPPING_KEY,
    MAX_BANDS,
    MAX_LEVEL,
    BandMapping,
    convert_to_levels,
    select_band_groups,
)
from edgejscc.imaging.band_statistics import measure_bands
from edgejscc.imaging.tiling import Window

if TYPE_CHECKING:
    from edgejscc.imaging.rasters import Raster, Scene


@dataclass(frozen=True)
class ConvertedRaster:
    """A `Raster` of `shape` and `dtype` that applies `convert` to each window of `source`."""

    source: Raster
    convert: Callable[[NDArray[Any]], NDArray[Any]]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, window: Window, /) -> NDArray[Any]:
        return self.convert(self.source[window])


def adapt_scene(
    scene: Scene,
    bands: int,
    white_level: int | None,
    deep_white_level: int | None,
    use_mapping: bool,
    name: str = "the image",
) -> Scene:
    """Return `scene` with a white level and the model's band count, or with a `BandMapping`.

    Args:
        scene: The samples. If they are uint8, its white level is the default.
        bands: The model's band count.
        white_level: The sample value to normalize to 1. Without any, the data's range is used.
        deep_white_level: The default for uint16 samples.
        use_mapping: Whether the samples stay as they are, with a mapping in the metadata, so that
            an image codec can restore them. Otherwise they are converted as they are read.
        name: Identifies the image in messages.

    Raises:
        InputError: If the model cannot take the scene's bands, or `white_level` is out of range.
    """
    dtype, band_count = scene.dtype, scene.shape[2]
    max_bands = MAX_BANDS if use_mapping else 1
    if band_count != bands and not (bands == GROUP_SIZE and 1 <= band_count <= max_bands):
        hint = "Select them with `bands`, or train" if band_count > bands else "Train"
        raise InputError(
            f"The model takes {bands} bands, but {name} has {band_count}. "
            f"{hint} a model with `config` bands={band_count}."
        )
    if use_mapping and (mapping := BandMapping.from_metadata(band_count, scene.metadata)):
        if mapping.dtype != dtype.name:
            raise InputError(f"The metadata is for {mapping.dtype} samples, not {dtype.name}.")
        return _attach_mapping(scene, mapping)
    defaults = {"uint8": scene.white_level, "uint16": deep_white_level}
    white_level = defaults.get(dtype.name) if white_level is None else white_level
    limit = float(np.finfo(dtype).max) if dtype.kind == "f" else np.iinfo(dtype).max
    if white_level is not None and not 1 <= white_level <= limit:
        raise InputError(
            f"The samples of {name} are {8 * dtype.itemsize}-bit, so its white level cannot be "
            f"{white_level}."
        )
    if white_level and dtype.name in defaults and (band_count == bands or not use_mapping):
        scene.white_level = white_level
    elif use_mapping:
        return _attach_mapping(scene, _measure_mapping(scene, bands, white_level))
    else:
        scene = _normalize_scene(scene, _measure_mapping(scene, band_count, white_level))
    if band_count != bands:
        shape = (*scene.shape[:2], bands)
        scene.raster = ConvertedRaster(
            scene.raster, lambda p: p.repeat(bands, 2), shape, scene.dtype
        )
        scene.changes.append("The image is grayscale, and was sent as three equal bands.")
    return scene


def _measure_mapping(scene: Scene, bands: int, white_level: int | None) -> BandMapping:
    """Return the mapping for a model of `bands` bands. Clipping adds a note to `scene`."""
    minimums, maximums, covariance = measure_bands(scene.raster, scene.read_mask)
    low, high = minimums.min(), maximums.max()
    if white_level:
        if low < 0 or high > white_level:
            scene.changes.append(
                f"Samples span {low:g} to {high:g}, and the white level is {white_level}: values "
                "above it or below 0 were clipped."
            )
        minimums[:], maximums[:] = 0, white_level
    elif bands != GROUP_SIZE:
        # Training scales all bands alike, and a model with other bands knows each of them.
        minimums[:], maximums[:] = low, high
    groups = select_band_groups(covariance) if len(minimums) > bands else (range(len(minimums)),)
    ranges = tuple(minimums.tolist()), tuple(maximums.tolist())
    return BandMapping(scene.dtype.name, *ranges, tuple(map(tuple, groups)), white_level)


def _attach_mapping(scene: Scene, mapping: BandMapping) -> Scene:
    """Set the white level that the header stores, which only describes unsigned samples."""
    is_unsigned = mapping.dtype in ("uint8", "uint16")
    white_level = (mapping.white_level if is_unsigned else None) or MAX_LEVEL
    white_level = min(white_level, 255) if mapping.dtype == "uint8" else white_level
    return replace(scene, white_level=white_level, metadata=scene.metadata | mapping.to_metadata())


def _normalize_scene(scene: Scene, mapping: BandMapping) -> Scene:
    low, high = mapping.value_range
    raster = ConvertedRaster(
        scene.raster, lambda p: convert_to_levels(p, low, high - low), scene.shape, np.dtype("u2")
    )
    # The no-data value, scales and units describe the original samples.
    metadata = {k: value for k, value in scene.metadata.items() if k not in ("raster", MAPPING_KEY)}
    return replace(scene, raster=raster, white_level=MAX_LEVEL, metadata=metadata)


def apply_profile_mapping(scene: Scene, expected: BandMapping, name: str) -> None:
    """Give `scene` the mapping that the receiver of a raw stream assumes, if it has a mapping.

    Raises:
        InputError: If that would clip samples of `scene`, or change their type.
    """
    actual = BandMapping.from_metadata(scene.shape[2], scene.metadata)
    if actual is None or len(actual.minimums) != len(expected.minimums):
        return  # the comparison of the headers reports it
    if actual.dtype != expected.dtype:
        raise InputError(
            f"{name} has {actual.dtype} samples, but the profile has {expected.dtype}."
        )
    ranges = zip(
        actual.minimums, actual.maximums, expected.minimums, expected.maximums, strict=True
    )
    for band, (low, high, min_value, max_value) in enumerate(ranges, 1):
        if low < min_value or high > max_value:
            raise InputError(
                f"Band {band} of {name} spans {low:g} to {high:g}, outside the profile's "
                f"{min_value:g} to {max_value:g}, and raw samples carry no range. Encode the "
                "profile with a `white_level`, or from an image that spans every frame's range."
            )
    scene.metadata = scene.metadata | expected.to_metadata()
