import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edgejscc.imaging.blending import blend_tiles
from edgejscc.imaging.tiling import MAX_SINGLE_TILE, SCENE_TILE, Tiling

IMAGE_SIZES = st.integers(1, 70)


@st.composite
def generate_tiling(draw):
    overlap = draw(st.integers(0, 8))
    tile_size = st.integers(max(1, 2 * overlap), 40)
    return Tiling(draw(tile_size), draw(tile_size), overlap)


@given(IMAGE_SIZES, IMAGE_SIZES, generate_tiling())
def test_tiles_cover_each_pixel_exactly_once(height, width, tiling):
    coverage = np.zeros((height, width), int)
    tiles = list(tiling.tiles(height, width))
    for tile in tiles:
        coverage[tile.rows.kept, tile.columns.kept] += 1
        for span, tile_size, length in zip(
            tile, (tiling.height, tiling.width), coverage.shape, strict=True
        ):
            assert span.source.start <= span.kept.start <= span.kept.stop <= span.source.stop
            assert span.source.stop - span.source.start == min(tile_size, length)
    assert (coverage == 1).all()
    assert len(tiles) == tiling.count(height, width)


@given(st.integers(1, 65_536), st.integers(1, 65_536), st.sampled_from([1, 8, 16, 32]))
def test_dynamic_tiling_is_stride_aligned_with_bounded_overhead(height, width, stride):
    tiling = Tiling.for_dynamic_shape(height, width, stride)
    count = tiling.count(height, width)
    assert tiling.height % stride == tiling.width % stride == 0
    assert (count == 1) == (max(height, width) <= MAX_SINGLE_TILE)
    assert count == 1 or max(tiling.height, tiling.width) <= SCENE_TILE
    if min(height, width) > 1000:
        assert count * tiling.height * tiling.width < 1.16 * height * width


def test_fixed_tiling_overlaps_only_within_tile_count_limit():
    assert Tiling.for_fixed_shape(10_980, 10_980, (512, 512)).overlap == 8
    assert Tiling.for_fixed_shape(512, 768, (256, 256)).overlap == 0


@given(IMAGE_SIZES, IMAGE_SIZES, generate_tiling())
def test_blend_tiles_reconstructs_image(height, width, tiling):
    image = np.random.default_rng(0).integers(0, 65_536, (height, width, 2), np.uint16)
    tiles = (
        (t, image[t.rows.source, t.columns.source].copy()) for t in tiling.tiles(height, width)
    )
    result, write_counts = np.zeros_like(image), np.zeros((height, width))
    for window, pixels in blend_tiles(tiles, image.shape, tiling.overlap):
        result[window] = pixels
        write_counts[window] += 1
    assert (write_counts == 1).all()
    assert np.array_equal(result, image)


def test_blend_tiles_spreads_step_over_overlap():
    tiling, result = Tiling(32, 32, 8), np.zeros((56, 56, 1), int)
    levels = zip(tiling.tiles(56, 56), (0, 80, 80, 160), strict=True)
    tiles = ((tile, np.full((32, 32, 1), level, np.uint8)) for tile, level in levels)
    for window, pixels in blend_tiles(tiles, result.shape, 8):
        result[window] = pixels
    assert (result[0, 0], result[-1, -1]) == (0, 160)
    assert max(np.abs(np.diff(result, axis=axis)).max() for axis in (0, 1)) == 10


def test_band_groups_get_smaller_tiles():
    for group_count, max_size in (1, 1024), (5, 512), (70, 256):
        tiling = Tiling.for_dynamic_shape(10_980, 10_980, 8, group_count)
        assert 0.9 * max_size < tiling.height == tiling.width <= max_size
