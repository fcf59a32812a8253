"""Allocation, side information and packing, without a network."""

import dataclasses
import math

import numpy as np
import pytest

from edgejscc.bundle.variable_rate import AllocationRule, VariableRateInfo
from edgejscc.imaging.patterns import load_sample_photo
from edgejscc.link.channels import awgn
from edgejscc.variable_rate.allocation import CHANNEL_COUNTS
from edgejscc.variable_rate.packing import UNIFORM, TileFormat
from edgejscc.variable_rate.rate_map import count_values, make_code_mask
from edgejscc.variable_rate.scene_budget import divide_budget
from edgejscc.variable_rate.side_information import SideInformation
from edgejscc.variable_rate.tiles import RateCurve, TileAllocator

INFO = VariableRateInfo(8, 32, CHANNEL_COUNTS, AllocationRule(1.4, 1))
# Like a model whose encoder outputs a level for each position, some of which send nothing.
PER_POSITION_INFO = VariableRateInfo(16, 16, (0, 3, 8, 21, 40))


def make_code(tile_format, rng):
    info = tile_format.info
    size = [length * info.cell_size // info.code_stride for length in tile_format.map_shape]
    return 0.3 * rng.standard_normal((1, info.channel_counts[-1], *size), np.float32)


def assert_round_trip(tile_format, side_information, symbol_count, rng):
    code = make_code(tile_format, rng)
    symbols = tile_format.pack(code, side_information, symbol_count)
    assert symbols.shape == (symbol_count,) and symbols.dtype == np.complex64
    assert np.mean(np.abs(symbols) ** 2) == pytest.approx(1, abs=1e-4)
    unpacked = tile_format.unpack(symbols)
    expected = code * make_code_mask(tile_format.info, side_information.rate_map)
    np.testing.assert_allclose(unpacked.code, expected, rtol=0.007)
    np.testing.assert_array_equal(unpacked.side_information.rate_map, side_information.rate_map)
    return unpacked.side_information


@pytest.mark.parametrize("seed", range(24))
def test_allocated_tile_fills_its_budget_and_round_trips(seed):
    rng = np.random.default_rng(seed)
    height, width = 32 * rng.integers(1, 8, 2)
    pixels = load_sample_photo("astronaut")[:height, :width]
    roi = rng.random((height, width)) < 0.001 if seed % 3 == 0 else None
    tile_format = TileFormat.select(INFO, pixels.shape, 1 + seed % 2, roi is not None)
    symbol_count = tile_format.min_symbol_count + int(rng.integers(pixels.size // 6)) * bool(seed)
    sent = TileAllocator(tile_format, pixels, 255, roi=roi).allocate(symbol_count)
    unused_count = tile_format.get_value_budget(symbol_count) - count_values(INFO, sent.rate_map)
    assert unused_count >= 0
    assert unused_count < 15 * 64 or sent.rate_map.min() == len(CHANNEL_COUNTS) - 1
    received = assert_round_trip(tile_format, sent, symbol_count, rng)
    assert received.log_threshold == sent.log_threshold
    np.testing.assert_allclose(received.band_means, pixels.mean(axis=(0, 1)) / 255, atol=0.002)
    np.testing.assert_array_equal(received.statistics, sent.statistics)
    np.testing.assert_array_equal(received.roi_cells, sent.roi_cells)


def test_rate_map_from_an_encoder_graph_round_trips():
    rng = np.random.default_rng(0)
    tile_format = TileFormat.select(PER_POSITION_INFO, (112, 176, 3), 1)
    rate_map = rng.integers(0, 5, (7, 11))
    assert tile_format.side_bit_count == 10 + 3 * rate_map.size
    assert_round_trip(tile_format, SideInformation(rate_map), 3000, rng)


def test_only_small_tiles_have_the_uniform_map():
    assert TileFormat.select(INFO, (64, 64, 3), 1).group_size == UNIFORM
    assert TileFormat.select(INFO, (128, 128, 3), 1).group_size != UNIFORM


@pytest.mark.parametrize(
    ("shape", "tile_count", "bit_count", "symbol_count"),
    [((64, 64, 3), 1, 65, 216), ((512, 768, 3), 1, 449, 888), ((1024, 1024, 3), 4, 1089, 2048)],
)
def test_side_information_length_is_pinned(shape, tile_count, bit_count, symbol_count):
    tile_format = TileFormat.select(INFO, shape, tile_count)
    assert (tile_format.side_bit_count, tile_format.side_symbol_count) == (bit_count, symbol_count)


def test_small_object_on_a_plain_background_raises_its_level():
    tile_format = TileFormat.select(INFO, (256, 256, 3), 1)
    for top in range(64, 96, 8):
        pixels = np.full((256, 256, 3), 60, np.uint8)
        pixels[128:] = load_sample_photo("astronaut")[:128, :256]
        pixels[top + 2 : top + 5, 75:78] = 255
        rate_map = TileAllocator(tile_format, pixels, 255).allocate(16000).rate_map
        assert rate_map[2, 2] > rate_map[0, 6] + 2


def test_masked_cells_take_the_lowest_level():
    pixels = load_sample_photo("astronaut")[:256, :256]
    valid = np.ones((256, 256, 1), bool)
    valid[:, 128:] = False
    tile_format = TileFormat.select(INFO, pixels.shape, 1)
    allocator = TileAllocator(tile_format, pixels, 255, valid)
    assert allocator.allocate(12000).rate_map[:, 4:].max() == 0
    valid_part = allocator.scaled_image[0, :, :, :128].transpose(1, 2, 0)
    np.testing.assert_allclose(valid_part, pixels[:, :128] / 255, atol=1e-6)


@pytest.fixture(scope="module")
def packed_tile():
    tile_format = TileFormat.select(INFO, (192, 256, 3), 1)
    code = make_code(tile_format, np.random.default_rng(0))
    return tile_format, tile_format.pack(code, tile_format.make_example(4000), 4000)


def test_side_information_decodes_at_minus_5_db(packed_tile):
    tile_format, symbols = packed_tile
    rng = np.random.default_rng(0)
    assert all(tile_format.unpack(awgn(symbols, -5, rng)) for _ in range(200))


def test_side_information_of_a_high_rate_decodes_at_minus_10_db():
    tile_format, rng = TileFormat.select(INFO, (512, 768, 3), 1), np.random.default_rng(0)
    side_information = tile_format.make_example(196_608)
    symbols = tile_format.pack(make_code(tile_format, rng), side_information, 196_608)
    assert np.mean(np.abs(symbols) ** 2) == pytest.approx(1, abs=1e-4)
    assert all(tile_format.unpack(awgn(symbols, -10, rng)) for _ in range(10))


def test_side_information_survives_a_burst_at_any_position(packed_tile):
    tile_format, symbols = packed_tile
    for start in range(0, 3001, 500):
        received = awgn(symbols, 10, np.random.default_rng(start))
        received[start : start + 1000] = 0
        assert tile_format.unpack(received)


def test_unpack_rejects_noise_and_another_format(packed_tile):
    tile_format, symbols = packed_tile
    assert tile_format.unpack(awgn(symbols, -20, np.random.default_rng(0))) is None
    assert dataclasses.replace(tile_format, has_roi=True).unpack(symbols) is None
    assert tile_format.unpack(symbols[:10]) is None


@pytest.mark.parametrize("seed", range(20))
def test_divide_budget_is_exact_and_stays_on_each_curve(seed):
    rng = np.random.default_rng(seed)
    counts = (100 + rng.integers(0, 500, (rng.integers(2, 30), 12)).cumsum(axis=1)).astype(float)
    totals = counts.sum(axis=0)
    budget = int(rng.integers(totals[0], totals[-1]) if seed > 1 else totals[-seed])
    shares = divide_budget([RateCurve(row, row * math.nan, 1) for row in counts], budget)
    assert sum(shares) == budget
    upper = max(1, np.searchsorted(totals, budget))
    assert (counts[:, upper - 1] <= shares).all() and (shares <= counts[:, upper]).all()
