"""Image quality metrics.

All functions take the H x W x C arrays `reference` and `decoded`, with values in 0..`white_level`.
`valid` is an optional bool array of the same shape: samples where it is False affect no score,
and `InputError` is raised if it is False everywhere.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from edgejscc.errors import InputError

# Identical images score this, so that a mean over images stays finite.
PERFECT_PSNR_DB = 100.0
SSIM_WINDOW_SIZE, SSIM_SIGMA = 11, 1.5
MS_SSIM_SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
MIN_MS_SSIM_SIZE = (SSIM_WINDOW_SIZE - 1) * 2 ** (len(MS_SSIM_SCALE_WEIGHTS) - 1) + 1
# Images are scored in patches that fit in the CPU cache. Their matrix products stay under 2**18
# multiplications: larger ones start BLAS threads, which spin and stall on a busy machine.
_PATCH_ROWS, _PATCH_COLUMNS, _BLOCK = 32, 128, 16


def _count_valid(reference: NDArray[Any], valid: NDArray[Any] | None) -> int:
    if valid is not None and not valid.any():
        raise InputError("Every pixel of the image is masked, so it has no quality score.")
    return reference.size if valid is None else int(np.count_nonzero(valid))


def compute_psnr(
    reference: NDArray[Any],
    decoded: NDArray[Any],
    white_level: float = 255,
    valid: NDArray[Any] | None = None,
) -> float:
    """Return the PSNR in dB over all bands, at most `PERFECT_PSNR_DB`."""
    total, count = 0.0, _count_valid(reference, valid)
    for row in range(0, len(reference), _PATCH_ROWS):
        rows = slice(row, row + _PATCH_ROWS)
        squares = np.square(reference[rows].astype(np.float64) - decoded[rows])
        total += float(squares.sum() if valid is None else squares.sum(where=valid[rows]))
    if total == 0:
        return PERFECT_PSNR_DB
    return min(PERFECT_PSNR_DB, 10 * math.log10(white_level**2 * count / total))


@functools.cache
def _make_gaussian_matrix(output_count: int, size: int) -> NDArray[np.float32]:
    """Return a banded matrix whose row i is the Gaussian window at offset i."""
    taps = np.exp(-((np.arange(size) - (size - 1) / 2) ** 2) / (2 * SSIM_SIGMA**2))
    return np.array(
        [np.convolve(row, taps / taps.sum()) for row in np.eye(output_count)], np.float32
    )


def _blur(maps: NDArray[np.float32], size: int) -> NDArray[np.float32]:
    """Filter N x H x W x C `maps` to N x W' x C x H', at the offsets where the window fits.

    Banded matrix products multiply mostly zeros, but are faster than sums of shifted arrays.
    """
    count, height, width, bands = maps.shape
    rows, columns = height - size + 1, width - size + 1
    # One product for each `width` of a row's values.
    chunks = maps.reshape(count, height, bands, width).transpose(0, 2, 3, 1)
    blurred = chunks @ _make_gaussian_matrix(rows, size).T
    blurred = blurred.reshape(count, width, -1)
    block = _BLOCK if columns % _BLOCK == 0 else columns
    map_stride, column_stride, value_stride = blurred.strides
    windows = as_strided(
        blurred,
        (count, columns // block, block + size - 1, bands * rows),
        (map_stride, block * column_stride, column_stride, value_stride),
    )
    return (_make_gaussian_matrix(block, size) @ windows).reshape(count, columns, bands, rows)


def _compute_patch_sums(
    x: NDArray[Any], y: NDArray[Any], white_level: float, size: int, valid: NDArray[Any] | None
) -> NDArray[np.float32]:
    """Return the sums of SSIM, of its structure term and of the windows' weights, as 3 x C.

    SSIM is written in x + y and x - y, which takes four blurs and not five. With `valid`, each
    window is renormalized over its valid samples, and weighted by their fraction of it.
    """
    maps = np.empty((4, *x.shape), np.float32)
    maps[2], maps[3] = x, y
    np.add(maps[2], maps[3], out=maps[0])
    np.subtract(maps[2], maps[3], out=maps[1])
    # Centering keeps the variance accurate in float32.
    maps[0] -= white_level
    np.square(maps[:2], out=maps[2:])
    if valid is None:
        blurred = _blur(maps, size)
    else:
        weights = _blur(np.ascontiguousarray(valid[None], np.float32), size)
        blurred = _blur(maps * valid, size)
        np.divide(blurred, weights, out=blurred, where=weights > 0)
    means, variances = blurred[:2], blurred[2:]
    variances -= np.square(means)
    means[0] += white_level
    np.square(means, out=means)
    for (total, difference), constant in ((means, 0.01), (variances, 0.03)):
        total += 2 * (constant * white_level) ** 2
        np.divide(total - difference, total + difference, out=total)
    means[0] *= variances[0]
    if valid is not None:
        return np.concatenate([blurred[::2] * weights, weights]).sum(axis=(1, 3))
    _, columns, bands, rows = blurred.shape
    sums = np.add.reduce(blurred[::2], axis=1).sum(axis=-1)
    return np.vstack([sums, np.full(bands, rows * columns, np.float32)])


def compute_ssim_terms(
    reference: NDArray[Any],
    decoded: NDArray[Any],
    white_level: float = 255,
    valid: NDArray[Any] | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the mean SSIM and contrast-structure term of each band that has valid samples."""
    _count_valid(reference, valid)
    height, width, bands = reference.shape
    size = min(SSIM_WINDOW_SIZE, height, width)
    rows, columns = height - size + 1, width - size + 1
    sums = np.zeros((3, bands))
    edges = sorted({*range(0, columns, _PATCH_COLUMNS), columns - columns % _BLOCK, columns})
    for top in range(0, rows, _PATCH_ROWS):
        strip = slice(top, top + _PATCH_ROWS + size - 1)
        for left, right in itertools.pairwise(edges):
            patch = strip, slice(left, right + size - 1)
            patch_valid = None if valid is None else valid[patch]
            sums += _compute_patch_sums(
                reference[patch], decoded[patch], white_level, size, patch_valid
            )
    sums = sums[:, sums[2] > 0]
    return sums[0] / sums[2], sums[1] / sums[2]


def compute_ssim(
    reference: NDArray[Any],
    decoded: NDArray[Any],
    white_level: float = 255,
    valid: NDArray[Any] | None = None,
) -> float:
    """Return SSIM (Wang et al. 2004), with a Gaussian window of 11 x 11 or the image size."""
    return float(compute_ssim_terms(reference, decoded, white_level, valid)[0].mean())


def _downsample(image: NDArray[Any]) -> NDArray[np.float32]:
    """Return the mean of each 2 x 2 block. An odd dimension repeats its last pixel."""
    height, width, bands = image.shape
    if height % 2 or width % 2:
        image = np.pad(image, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
    pairs = np.add(image[::2], image[1::2], dtype=np.float32)
    averaging_matrix = np.tile(np.eye(bands, dtype=np.float32) / 4, (2, 1))
    return pairs.reshape(len(pairs), -1, 2 * bands) @ averaging_matrix


def compute_ssim_and_ms_ssim(
    reference: NDArray[Any],
    decoded: NDArray[Any],
    white_level: float = 255,
    valid: NDArray[Any] | None = None,
) -> tuple[float, float | None]:
    """Return SSIM and MS-SSIM (Wang et al. 2003), which share the full-resolution scale.

    Both are means over the bands. MS-SSIM is None if the height or width is below
    `MIN_MS_SSIM_SIZE`, where the window does not fit at all five scales.
    """
    ssim, structure = compute_ssim_terms(reference, decoded, white_level, valid)
    single_scale = float(ssim.mean())
    if min(reference.shape[:2]) < MIN_MS_SSIM_SIZE:
        return single_scale, None
    product = np.ones_like(ssim)
    for weight in MS_SSIM_SCALE_WEIGHTS[:-1]:
        product *= np.maximum(structure, 0) ** weight
        if valid is None:
            reference, decoded = _downsample(reference), _downsample(decoded)
        else:
            sums = _downsample(reference * valid), _downsample(decoded * valid)
            valid = _downsample(valid)
            reference, decoded = (part / np.where(valid > 0, valid, 1) for part in sums)
        ssim, structure = compute_ssim_terms(reference, decoded, white_level, valid)
    return single_scale, float((product * np.maximum(ssim, 0) ** MS_SSIM_SCALE_WEIGHTS[-1]).mean())
