import numpy as np
import pytest
import rasterio
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from edgejscc.errors import InputError
from edgejscc.imaging.geotiff import write_geotiff
from edgejscc.imaging.rasters import open_scene

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
PIXELS = np.random.default_rng(0).integers(0, 4096, (40, 300, 5), np.uint16)
GRID = {"crs": "EPSG:32632", "transform": rasterio.Affine(10, 0.1, 600_000.25, 0.2, -10, 5.3e6)}
CONTROL_POINTS = [GroundControlPoint(row, 2 * row, 8 + row / 7, 47 - row, 300) for row in range(4)]
COEFFS = [1.0] + [0.125] * 19
RPC_MODEL = RPC(100, 500, 47, 0.1, COEFFS, COEFFS, 20, 20, 8, 0.1, COEFFS, COEFFS, 150, 150)


def save_tiff(path, pixels=PIXELS, **options):
    height, width, bands = pixels.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, bands, dtype=pixels.dtype, **options
    ) as file:
        file.write(pixels.transpose(2, 0, 1))
    return path


def read_contents(path):
    with rasterio.open(path) as file:
        points = [(p.row, p.col, p.x, p.y, p.z) for p in file.gcps[0]], file.gcps[1]
        bands = file.nodata, file.descriptions, file.scales, file.offsets, file.dtypes
        area_or_point = None if file.gcps[0] else file.tags()
        return (
            file.crs,
            file.transform,
            points,
            file.rpcs,
            area_or_point,
            bands,
            file.read().tolist(),
        )


@pytest.mark.parametrize(
    "georeferencing", [GRID, {"gcps": CONTROL_POINTS, "crs": "EPSG:4326"}, {"rpcs": RPC_MODEL}, {}]
)
@pytest.mark.parametrize("area_or_point", ["Area", "Point"])
def test_georeferencing_round_trip(tmp_path, georeferencing, area_or_point):
    with rasterio.open(save_tiff(tmp_path / "in.tif", nodata=0, **georeferencing), "r+") as file:
        file.descriptions, file.scales = list("abcdé"), [1e-4] * 5
        if "crs" in georeferencing:
            file.update_tags(AREA_OR_POINT=area_or_point)
    with open_scene(tmp_path / "in.tif", 5, use_mapping=True) as scene:
        windows = [(slice(0, 40), slice(0, 130)), (slice(0, 40), slice(130, 300))]
        tiles = [(window, scene.raster[window]) for window in windows]
        write_geotiff(tmp_path / "out.tif", scene.shape, scene.dtype, scene.metadata, tiles)
    assert read_contents(tmp_path / "out.tif") == read_contents(tmp_path / "in.tif")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.tif", "out.tif"]


def test_white_level_precedence_is_argument_then_model(tmp_path):
    path = save_tiff(tmp_path / "a.tif", nbits=12)
    for requested, trained, expected in [
        (3000, 3500, 3000),
        (None, 3500, 3500),
        (4095, None, 4095),
    ]:
        with open_scene(path, 5, requested, deep_white_level=trained) as scene:
            assert scene.read().max() == scene.white_level == expected
            assert ("clipped" in "".join(scene.notes)) == (expected < 4095)
    with open_scene(path, 5, 65_535) as scene:
        scene.read()
        assert scene.white_level == 65_535 and "lower `white_level`" in scene.notes[0]


@pytest.mark.parametrize("count", [2, 4, 5])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_open_scene_rejects_band_count_mismatch(tmp_path, count, dtype):
    pixels = PIXELS[..., :count].astype(dtype)
    path = save_tiff(tmp_path / "a.tif", pixels, photometric="minisblack", **GRID)
    with (
        pytest.raises(InputError, match=f"takes 3 bands, but .* has {count}"),
        open_scene(path, 3),
    ):
        pass


@pytest.mark.parametrize("georeferencing", [GRID, {}])
def test_alpha_band_is_dropped_only_if_model_has_fewer_bands(tmp_path, georeferencing):
    path = save_tiff(tmp_path / "a.tif", PIXELS[..., :4].astype("u1"), **georeferencing)
    for bands in (3, 4):
        with open_scene(path, bands) as scene:
            assert (scene.shape[2], len(scene.notes)) == (bands, 4 - bands)


def test_select_reads_requested_bands(tmp_path):
    with open_scene(save_tiff(tmp_path / "a.tif"), 3, 4095, select=[4, 3, 2]) as scene:
        assert np.array_equal(scene[3:20, 250:999], PIXELS[3:20, 250:, [3, 2, 1]])


def test_open_scene_rejects_complex_and_truncated_files(tmp_path):
    path = save_tiff(tmp_path / "a.tif", PIXELS.astype("c8"))
    with pytest.raises(InputError, match="complex64"), open_scene(path, 5):
        pass
    path.write_bytes(save_tiff(path).read_bytes()[:20_000])
    with pytest.raises(InputError, match="Cannot read"), open_scene(path, 5) as scene:
        scene.read()


def test_vrt_with_tif_suffix_is_rejected(tmp_path):
    target = save_tiff(tmp_path / "a.tif")
    source = f"<SimpleSource><SourceFilename>{target}</SourceFilename></SimpleSource>"
    band = f'<VRTRasterBand dataType="UInt16" band="1">{source}</VRTRasterBand>'
    (tmp_path / "b.tif").write_text(
        f'<VRTDataset rasterXSize="9" rasterYSize="9">{band}</VRTDataset>'
    )
    with pytest.raises(InputError, match="Cannot read"), open_scene(tmp_path / "b.tif", 1):
        pass


@pytest.mark.parametrize(
    "geo", [{"crs": "a.prj"}, {"transform": [1]}, {"gcps": 3}, {"rpcs": []}, 5]
)
def test_write_geotiff_rejects_corrupt_georeferencing(tmp_path, geo):
    with pytest.raises(InputError, match="georeferencing is corrupt"):
        write_geotiff(tmp_path / "a.tif", (8, 8, 1), np.dtype("u1"), {"geo": geo}, [])
    assert not list(tmp_path.iterdir())
