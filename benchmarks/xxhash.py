"""Spark's `xxhash64` in NumPy, so that the order of a shuffle can be checked without Spark."""

import numpy as np
from numpy.typing import NDArray

_PRIME_1 = np.uint64(0x9E3779B185EBCA87)
_PRIME_2 = np.uint64(0xC2B2AE3D27D4EB4F)
_PRIME_3 = np.uint64(0x165667B19E3779F9)
_PRIME_4 = np.uint64(0x85EBCA77C2B2AE63)
_PRIME_5 = np.uint64(0x27D4EB2F165667C5)
_SPARK_SEED = 42

Words = NDArray[np.uint64]


def xxhash64(bigints: NDArray[np.int64], integer: int) -> NDArray[np.int64]:
    """Equals `xxhash64(a BIGINT column, an INT)`. The hash of the first argument is the seed of the second."""
    seeds = np.full(len(bigints), _SPARK_SEED, np.uint64)
    seeds = _hash_8_bytes(bigints.view(np.uint64), seeds)
    integers = np.full(len(bigints), integer, np.uint64)
    return _hash_4_bytes(integers, seeds).view(np.int64)


def _hash_8_bytes(values: Words, seeds: Words) -> Words:
    state = seeds + _PRIME_5 + np.uint64(8)
    state ^= _rotate_left(values * _PRIME_2, 31) * _PRIME_1
    return _avalanche(_rotate_left(state, 27) * _PRIME_1 + _PRIME_4)


def _hash_4_bytes(values: Words, seeds: Words) -> Words:
    state = seeds + _PRIME_5 + np.uint64(4)
    state ^= values * _PRIME_1
    return _avalanche(_rotate_left(state, 23) * _PRIME_2 + _PRIME_3)


def _rotate_left(words: Words, bits: int) -> Words:
    return (words << np.uint64(bits)) | (words >> np.uint64(64 - bits))


def _avalanche(state: Words) -> Words:
    state = (state ^ (state >> np.uint64(33))) * _PRIME_2
    state = (state ^ (state >> np.uint64(29))) * _PRIME_3
    return state ^ (state >> np.uint64(32))
