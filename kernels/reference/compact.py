"""Private: the specification of the compact formats, in plain NumPy. docs/compact.md gives them in words.

Values go in as float64 and are rounded to float32 first. `noise` has a 32-bit word for each of them.
"""

import math
from collections.abc import Sequence

import numpy as np

from .. import outliers
from ..tables import BLOCK, Array
from . import DType, join_master, round_to, widen

NO_NOISE = 2**31
_WORD = 2**32
_INFINITY = 0x7F800000
# A level is a float32's exponent and its first three fraction bits. This one is the smallest normal number's.
_LOWEST_LEVEL = 8
_SMALLEST_NORMAL, _HUGE = 2.0**-126, 2.0**32


def _stir(key: int, word: int) -> int:
    x = (key + word + 0x9E3779B9) % _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B % _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 % _WORD
    return x ^ x >> 16


def noise_key(seed: int, position: int, step: int) -> int:
    key = 0
    for word in (seed % _WORD, seed // _WORD, position, step):
        key = _stir(key, word)
    return key


def noise(key: int, offset: int, shape: tuple[int, ...]) -> Array:
    counter = np.arange(math.prod(shape)).astype(np.uint32) + np.uint32((key + offset) % _WORD)
    words = counter * (counter * np.uint32(0x9E3779BA) + np.uint32(1))
    return words.astype(np.int64).reshape(shape)


def _float32_bits(x: Array, nan: int) -> Array:
    single = round_to(x, np.dtype(np.float32))
    return np.where(np.isnan(single), nan, single.view(np.uint32).astype(np.int64))


def _drop(bits: Array, noise: Array | int, count: int) -> Array:
    return np.asarray((bits + (noise >> (32 - count))) >> count)


def to_bfloat16(x: Array, noise: Array | int, bfloat16: DType) -> Array:
    return _drop(_float32_bits(x, 0x7FC00000), noise, 16).astype(np.uint16).view(bfloat16)


def split_short_master(x: Array, noise: Array | int, bfloat16: DType) -> tuple[Array, Array]:
    """The parameter and the int8 residual."""
    kept = _drop(_float32_bits(x, 0x7FC00000), noise, 8)
    weight = np.asarray((kept + 128) // 256)
    return weight.astype(np.uint16).view(bfloat16), np.asarray(kept - weight * 256).astype(np.int8)


def join_short_master(weight: Array, residual: Array) -> Array:
    return join_master(weight, np.asarray(residual.astype(np.int16) * 256))


def _each_element(of_blocks: Array, shape: tuple[int, ...]) -> Array:
    return np.repeat(of_blocks, BLOCK)[: math.prod(shape)].reshape(shape)


def _bases(scales: Array, shape: tuple[int, ...]) -> Array:
    """For each element, the level that its code counts up from."""
    return _each_element(8 * scales.astype(np.int64) + _LOWEST_LEVEL, shape)


def _outliers(v: Array) -> tuple[Array, Array]:
    """Which values are so huge that they would stop their whole block, and the largest of the others."""
    single = widen(round_to(v, np.dtype(np.float32)))
    blocks = np.pad(single.ravel(), (0, -single.size % BLOCK)).reshape(-1, BLOCK)
    ordinary = blocks < _HUGE
    largest = np.where(ordinary, blocks, 0).max(axis=1)
    are_few = np.sum(~ordinary, axis=1) < np.sum(ordinary & (blocks >= _SMALLEST_NORMAL), axis=1)
    floors = np.where(are_few, _HUGE * np.maximum(largest, 1), np.inf)
    return single >= _each_element(floors, v.shape), _each_element(largest, v.shape)


def without_outliers(*state: Array, kinds: Sequence[str] = ("signed", "positive")) -> list[Array]:
    """The state as 8-bit blocks keep it. A value that float32 cannot hold counts as infinite."""
    single = [round_to(x, np.dtype(np.float32)) for x in state]
    state = tuple(np.where(np.isinf(narrow), narrow, x) for narrow, x in zip(single, state, strict=True))
    return outliers.without_outliers(kinds, state, _outliers, np.where)


def encode(x: Array, noise: Array | int, dtype: DType) -> tuple[Array, Array]:
    """The codes, which are int8 for `m` and uint8 for `v`, and the blocks' scales."""
    signed = dtype == np.int8
    bits = _float32_bits(x, _INFINITY)
    levels = _drop(bits % 2**31 if signed else np.minimum(bits, _INFINITY), noise, 20)
    blocks = np.pad(levels.ravel(), (0, -levels.size % BLOCK)).reshape(-1, BLOCK)
    scales = np.maximum(blocks.max(axis=1) // 8 - (16 if signed else 32), 0)
    codes = levels - _bases(scales, levels.shape)
    if signed:
        codes = np.maximum(codes, 0) * np.where(bits >= 2**31, -1, 1)
    else:
        codes = np.where(levels > _LOWEST_LEVEL, np.maximum(codes, 1), 0)
    return np.asarray(codes).astype(dtype), scales.astype(np.uint8)


def decode(codes: Array, scales: Array) -> Array:
    levels = np.where(codes == 0, 0, np.abs(codes.astype(np.int64)) + _bases(scales, codes.shape))
    magnitudes = widen(np.asarray(levels << 20).astype(np.uint32).view(np.float32))
    return np.where(codes < 0, -magnitudes, magnitudes)
