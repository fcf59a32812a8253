from fractions import Fraction

import numpy as np
import pytest
from rasterio.crs import CRS
from rasterio.rpc import RPC
from shapely.geometry import shape

from edgejscc.errors import InputError
from edgejscc.imaging.tiling import Tiling
from edgejscc.link.frame import Header
from edgejscc.tasks.detection.boxes import Boxes
from edgejscc.tasks.detection.result import Detections
from edgejscc.tasks.geojson import make_feature_collection

FOOTPRINT = [(0, 0), (100, 0), (100, 100), (0, 100)]
WGS84 = CRS.from_epsg(4326).to_wkt()


def make_header(**geo):
    return Header("0" * 16, (100, 100, 3), Tiling(100, 100), Fraction(1, 6), 10, {"geo": geo})


def get_footprint(**geo):
    (feature,) = make_feature_collection(make_header(**geo), FOOTPRINT, [{}])["features"]
    geometry = shape(feature["geometry"])
    polygons = list(getattr(geometry, "geoms", [geometry]))
    assert all(polygon.is_valid and polygon.exterior.is_ccw for polygon in polygons)
    return polygons


def make_rpcs(longitude, height=0):
    """Return 0.02 degrees for 100 pixels. Each 500 m above `height` shifts the image by 5."""
    one, east, north, up = np.eye(20)[:4]
    line, sample = (list(one), list(-north), 49.5, 50), (list(one), list(east + up / 10), 49.5, 50)
    return RPC(height, 500, 36, 0.01, *line, longitude, 0.01, *sample).to_gdal()


@pytest.mark.parametrize(("height", "shift"), [(0, 0), (250, 0.0005), (3000, 0)])
def test_rpcs_are_evaluated_at_sea_level_if_in_range(height, shift):
    (polygon,) = get_footprint(rpcs=make_rpcs(14, height))
    assert polygon.bounds == pytest.approx((13.99 + shift, 35.99, 14.01 + shift, 36.01), abs=3e-5)


@pytest.mark.parametrize(
    "geo",
    [
        {"crs": WGS84, "transform": [2e-4, 0, 179.99, 0, -2e-4, 36.01]},
        {"crs": WGS84, "transform": [2e-4, 0, -180.01, 0, 2e-4, 35.99]},
        {"crs": CRS.from_epsg(3832).to_wkt(), "transform": [22.264, 0, 3338471.5, 0, -27.4, 4.3e6]},
        {
            "crs": WGS84,
            "gcps": [[0, 0, 179.99, 1, 0], [0, 100, -179.99, 1, 0], [9, 0, 179.99, 0, 0]],
        },
        {"rpcs": make_rpcs(180)},
    ],
)
def test_polygon_is_cut_at_antimeridian(geo):
    longitudes = [polygon.bounds[::2] for polygon in get_footprint(**geo)]
    np.testing.assert_allclose(longitudes, [(179.99, 180), (-180, -179.99)], atol=3e-5)


def test_global_footprint_is_not_cut():
    (polygon,) = get_footprint(crs=WGS84, transform=[3.6, 0, -180, 0, -1.8, 90])
    assert polygon.bounds == (-180, -90, 180, 90)


def test_polar_footprint_covers_all_longitudes():
    polygons = get_footprint(
        crs=CRS.from_epsg(3413).to_wkt(), transform=[1e3, 0, -4e4, 0, -1e3, 5e4]
    )
    assert sum(polygon.bounds[2] - polygon.bounds[0] for polygon in polygons) == pytest.approx(360)
    assert all(89 < polygon.bounds[1] < polygon.bounds[3] == 90 for polygon in polygons)


def test_score_threshold_selects_features_and_objects():
    boxes = Boxes(np.array([FOOTPRINT] * 3, float), np.array([0.9, 0.6, 0.2]), np.zeros(3, int))
    detections, header = Detections(("ship",), False, boxes), make_header(rpcs=make_rpcs(14))
    assert len(detections.to_geojson(header)["features"]) == 2
    for threshold, count in (0.1, 3), (0.7, 1), (1, 0):
        selected = detections.with_score_threshold(threshold)
        assert len(selected.to_geojson(header)["features"]) == count
        assert len(selected.to_json()["objects"]) == count
    for threshold in 0.01, 50, float("nan"):
        with pytest.raises(InputError, match="score_threshold"):
            detections.with_score_threshold(threshold)
