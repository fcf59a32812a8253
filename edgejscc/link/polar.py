"""Polar codes: construction, encoding and successive-cancellation (list) decoding.

Decoding uses the min-sum rule, so a common scale of the log-likelihood ratios (LLRs) has no effect.
A positive LLR means bit 0.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint8]
Floats = NDArray[np.float32]

# round(4096 * 2^(j/4)): the polarization weight of bit j of an index. Integers keep the
# construction identical on every platform.
_BIT_WEIGHTS = (
    4096, 4871, 5793, 6889, 8192, 9742, 11585, 13777, 16384, 19484, 23170, 27554, 32768,
)  # fmt: skip
MAX_CODE_LENGTH = 1 << len(_BIT_WEIGHTS)
# A subcode of at most this dimension is decoded by correlation with all of its codewords.
_MAX_LEAF_DIMENSION = 6
# A subcode of at least this dimension is first tested for an error-free hard decision.
_MIN_SHORTCUT_DIMENSION = 16


class _Leaf(NamedTuple):
    codebook: Floats


class _Branch(NamedTuple):
    left: _Leaf | _Branch
    right: _Leaf | _Branch
    packed_frozen_mask: bytes | None


class PolarCode:
    """The polar code of `length` bits (a power of 2, 8 to 8192) that carries `dimension` bits."""

    def __init__(self, length: int, dimension: int) -> None:
        self.length = length
        weights = np.zeros(1, np.int64)
        for weight in _BIT_WEIGHTS[: length.bit_length() - 1]:
            weights = np.concatenate([weights, weights + weight])
        self._information_indices = np.sort(np.argsort(weights, kind="stable")[-dimension:])

    @functools.cached_property
    def _tree(self) -> _Leaf | _Branch:
        information_mask = np.zeros(self.length, bool)
        information_mask[self._information_indices] = True
        return _build_tree(information_mask)

    def encode(self, messages: Bits) -> Bits:
        """Encode `messages` (rows, dimension) into codewords (rows, length)."""
        bits = np.zeros((len(messages), self.length), np.uint8)
        bits[:, self._information_indices] = messages
        return _transform_bits(bits)

    def decode(self, llrs: Floats) -> Bits:
        """Decode each row of `llrs` (rows, length) into a message; returns (rows, dimension)."""
        return self._extract_messages(_decode_rows(self._tree, llrs))

    def decode_list(self, llrs: Floats, list_size: int) -> Bits:
        """Return up to `list_size` messages for one word of `llrs` (length,), likeliest first."""
        signs, metrics, _ = _decode_paths(self._tree, llrs[None], np.zeros(1, "f4"), list_size)
        return self._extract_messages(signs[np.argsort(metrics)])

    def _extract_messages(self, signs: Floats) -> Bits:
        return _transform_bits((signs < 0).view(np.uint8))[:, self._information_indices]


@functools.lru_cache(maxsize=64)
def _get_stage_masks(length: int, row_count: int) -> list[tuple[int, int]]:
    indices = np.arange(length)
    shifts = [1 << stage for stage in range(length.bit_length() - 1)]
    return [
        (shift, int.from_bytes(np.packbits(indices & shift == 0).tobytes() * row_count, "big"))
        for shift in shifts
    ]


def _transform_packed(bits: NDArray[np.generic]) -> int:
    """The polar transform of each row, as one integer: far faster than a NumPy call per stage."""
    value = int.from_bytes(np.packbits(bits).tobytes(), "big")  # type: ignore[arg-type]
    for shift, mask in _get_stage_masks(bits.shape[1], len(bits)):
        value ^= (value << shift) & mask
    return value


def _transform_bits(bits: Bits) -> Bits:
    packed = _transform_packed(bits).to_bytes(bits.size // 8, "big")
    return np.unpackbits(np.frombuffer(packed, np.uint8)).reshape(bits.shape)


def _build_tree(information_mask: NDArray[np.bool_]) -> _Leaf | _Branch:
    length, dimension = information_mask.size, int(information_mask.sum())
    if dimension <= _MAX_LEAF_DIMENSION:
        indices = np.arange(length)
        codebook = np.ones((1, length), np.float32)
        for row_index in np.flatnonzero(information_mask):
            generator_row = np.where(indices & row_index == indices, -1, 1).astype(np.float32)
            codebook = np.concatenate([codebook, codebook * generator_row])
        return _Leaf(codebook)
    has_shortcut = dimension >= _MIN_SHORTCUT_DIMENSION
    return _Branch(
        _build_tree(information_mask[: length // 2]),
        _build_tree(information_mask[length // 2 :]),
        np.packbits(~information_mask).tobytes() if has_shortcut else None,
    )


def _combine_check_node(first: Floats, second: Floats) -> Floats:
    """sign(first) * sign(second) * min(|first|, |second|)."""
    return np.maximum(np.minimum(first, second), -np.maximum(first, second))


def _decode_rows(node: _Leaf | _Branch, llrs: Floats) -> Floats:
    """Successive cancellation of independent rows. Returns codewords as signs."""
    if isinstance(node, _Leaf):
        return node.codebook[(llrs @ node.codebook.T).argmax(axis=1)]
    if node.packed_frozen_mask is not None:
        frozen_mask = int.from_bytes(node.packed_frozen_mask * len(llrs), "big")
        if not _transform_packed(llrs < 0) & frozen_mask and llrs.all():
            return np.sign(llrs)
    middle = llrs.shape[1] // 2
    first, second = llrs[:, :middle], llrs[:, middle:]
    left = _decode_rows(node.left, _combine_check_node(first, second))
    right = _decode_rows(node.right, first * left + second)
    return np.concatenate([left * right, right], axis=1)


def _decode_paths(
    node: _Leaf | _Branch, llrs: Floats, metrics: Floats, list_size: int
) -> tuple[Floats, Floats, NDArray[np.intp]]:
    """List decoding. Returns each surviving path's signs, metric and parent row in `llrs`."""
    if isinstance(node, _Leaf):
        costs = ((metrics + np.abs(llrs).sum(axis=1))[:, None] - llrs @ node.codebook.T).ravel()
        survivors = costs.argpartition(min(list_size, costs.size) - 1)[:list_size]
        parents, codeword_indices = np.divmod(survivors, len(node.codebook))
        return node.codebook[codeword_indices], costs[survivors], parents
    middle = llrs.shape[1] // 2
    left_llrs = _combine_check_node(llrs[:, :middle], llrs[:, middle:])
    left, metrics, left_parents = _decode_paths(node.left, left_llrs, metrics, list_size)
    llrs = llrs[left_parents]
    right_llrs = llrs[:, :middle] * left + llrs[:, middle:]
    right, metrics, parents = _decode_paths(node.right, right_llrs, metrics, list_size)
    return np.concatenate([left[parents] * right, right], axis=1), metrics, left_parents[parents]
