"""Checksums of arrays."""

import zlib

import jax
import numpy as np

_CHECKSUM_BLOCK_BYTES = 16 << 20


def compute_checksum(tree: object) -> int:
    """Returns a CRC of the NumPy arrays in `tree`, which it reads in blocks along axis 0."""
    checksum = 0
    for leaf in map(np.atleast_1d, jax.tree.leaves(tree)):
        block_length = max(1, _CHECKSUM_BLOCK_BYTES // max(1, leaf[:1].nbytes))
        for start in range(0, len(leaf), block_length):
            block = np.ascontiguousarray(leaf[start : start + block_length])
            checksum = zlib.crc32(block.reshape(-1).view(np.uint8).data, checksum)
    return checksum >> 1  # checkpoints store 31 bits
