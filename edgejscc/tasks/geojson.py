"""Converts polygons from a frame's pixel coordinates to GeoJSON, which is always in WGS 84."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgejscc.errors import InputError, import_optional, summarize_error
from edgejscc.link.frame import Header

# 1e-7 degrees is about one centimeter.
DECIMALS = 7
# Points along an edge show which way around the globe it goes, even if it spans 360 degrees.
_POINTS_PER_EDGE = 4
Points = NDArray[np.float64]


def _unwrap_control_points(points: Points) -> Points:
    """Make the longitudes of N x (row, column, x, y, z) continuous across the antimeridian."""
    longitudes = points[:, 2] % 360
    if 0 < np.ptp(longitudes) < 180 < np.ptp(points[:, 2]):
        points[:, 2] = longitudes
    return points


def _pixels_to_wgs84(header: Header, points: Points) -> Points:
    geo = header.metadata.get("geo")
    geo = geo if isinstance(geo, dict) else {}
    has_map_coordinates = "crs" in geo and bool(geo.keys() & {"transform", "gcps"})
    if not has_map_coordinates and "rpcs" not in geo:
        raise InputError("The image has no georeferencing, so write the result as .json.")
    if not len(points):
        return points
    rasterio = import_optional("rasterio", "geo")
    warp = import_optional("rasterio.warp", "geo")
    rpc = import_optional("rasterio.rpc", "geo")
    height, width, _ = header.shape
    try:
        rows, columns = header.metadata.get("source_shape", (height, width))
        x, y = (points * (columns / width, rows / height)).T
        if not has_map_coordinates:
            rpcs = rpc.RPC.from_gdal(geo["rpcs"])
            # Sea level, as in GDAL, unless the model's range of heights excludes it.
            z = 0 if abs(rpcs.height_off) <= abs(rpcs.height_scale) else rpcs.height_off
            mapped = rasterio.transform.xy(rpcs, y, x, np.full(len(x), z), offset="ul")
        else:
            # GDAL would open any other received text as a file path or URL.
            code = re.fullmatch(r"EPSG:(\d+)", geo["crs"], re.IGNORECASE)
            crs = rasterio.CRS.from_epsg(code[1]) if code else rasterio.CRS.from_wkt(geo["crs"])
            if "transform" in geo:
                transform = rasterio.Affine(*geo["transform"])
            else:
                gcps = np.array(geo["gcps"], np.float64)
                gcps = _unwrap_control_points(gcps) if crs.is_geographic else gcps
                transform = [rasterio.control.GroundControlPoint(*row) for row in gcps.tolist()]
            mapped = rasterio.transform.xy(transform, y, x, offset="ul")
            mapped = warp.transform(crs, "OGC:CRS84", *mapped)
        if not np.isfinite(mapped).all():
            raise ValueError("it maps a pixel to no position on Earth.")
        return np.column_stack(mapped)
    except Exception as error:  # GDAL's exception classes are private
        raise InputError(
            f"Invalid georeferencing in the frame's header: {summarize_error(error)}"
        ) from error


def _clip_ring(ring: Points, side: int) -> Points:
    """Return the closed part of the closed `ring` in which `side` * longitude <= 180."""
    points = []
    for start, end in pairwise(ring):
        start_excess, end_excess = side * start[0] - 180, side * end[0] - 180
        if start_excess <= 0:
            points.append(start)
        if start_excess * end_excess < 0:
            points.append(start + (end - start) * start_excess / (start_excess - end_excess))
    return np.array(points + points[:1])


def _make_geometry(outline: Points) -> dict[str, Any]:
    """Return a quadrilateral as RFC 7946 requires: counterclockwise, and cut at the antimeridian.

    `outline` has `_POINTS_PER_EDGE` (longitude, latitude) points for each edge.
    """
    ring = np.vstack([outline, outline[:1]])
    ring[:, 0] = np.unwrap(ring[:, 0], period=360)
    if abs(ring[-1, 0] - ring[0, 0]) > 180:  # the outline encloses a pole
        pole = math.copysign(90, ring[:, 1].mean())
        ring = np.vstack([ring, (ring[-1, 0], pole), (ring[0, 0], pole), ring[0]])
    else:
        ring = ring[[*range(0, len(outline), _POINTS_PER_EDGE), 0]]
    x, y = (ring - ring[0]).T
    ring = (ring if x[:-1] @ y[1:] > x[1:] @ y[:-1] else ring[::-1]).round(DECIMALS)
    first_turn = math.floor((ring[:, 0].min() + 180) / 360)
    last_turn = max(first_turn, math.ceil((ring[:, 0].max() - 180) / 360))
    polygons = [
        [_clip_ring(_clip_ring(ring - (360 * turn, 0), 1), -1).round(DECIMALS).tolist()]
        for turn in range(first_turn, last_turn + 1)
    ]
    if len(polygons) == 1:
        return {"type": "Polygon", "coordinates": polygons[0]}
    return {"type": "MultiPolygon", "coordinates": polygons}


def make_feature_collection(
    header: Header, corners: ArrayLike, properties: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Return a GeoJSON feature collection with one feature for each quadrilateral.

    Args:
        header: A header whose metadata has georeferencing.
        corners: N x 4 x (x, y), in the pixels of `header.shape`, from its top left corner.
        properties: The N features' properties.

    Raises:
        InputError: If the georeferencing is missing or invalid.
    """
    starts = np.asarray(corners, np.float64).reshape(-1, 4, 1, 2)
    fractions = np.arange(_POINTS_PER_EDGE)[:, None] / _POINTS_PER_EDGE
    points = starts + fractions * (np.roll(starts, -1, axis=1) - starts)
    outlines = _pixels_to_wgs84(header, points.reshape(-1, 2)).reshape(-1, 4 * _POINTS_PER_EDGE, 2)
    features = [
        {"type": "Feature", "geometry": _make_geometry(outline), "properties": dict(values)}
        for outline, values in zip(outlines, properties, strict=True)
    ]
    return {"type": "FeatureCollection", "features": features}
