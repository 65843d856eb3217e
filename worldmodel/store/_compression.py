"""Cut an episode's arrays into chunks, and code each as HDF5's standard shuffle and deflate filters would.

HDF5's own filters run under h5py's global lock, with zlib. Here they run on any thread without the GIL, with Intel's
ISA-L, which is four to eight times as fast. A chunk is a zlib stream (RFC 1950) of deflate blocks (RFC 1951).

Shuffling puts the first bytes of all numbers together, then the second bytes, and so on. That helps noisy numbers,
whose high bytes are alike and whose low bytes are random. It harms clean images, which repeat whole numbers.
"""

import math
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from isal import isal_zlib

# Deflate finds a small frame again in the next one, but only within a chunk, and a reader inflates whole chunks.
CHUNK_BYTES = 2**17
SMALLEST_ARRAY = 2**12  # below this, a chunk's index and header cost more than compression saves
LARGEST_STEP = 2**30  # HDF5's limit on a chunk is 4 GiB
LEVEL = 2

NOT_SHUFFLED = 1
"""HDF5's filter mask for a chunk that skipped the first filter."""

_ZLIB_HEADER, _LAST_BLOCK = b"\x78\x01", b"\x01\x00\x00\xff\xff"
_LONGEST_STORED_BLOCK = 2**16 - 1


class Chunk(NamedTuple):
    data: bytes
    filter_mask: int


def chunk_length(shape: tuple[int, ...], dtype: np.dtype) -> int | None:
    """How many steps of one episode's array go in a chunk, or `None` if the array is not compressed."""
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST_ARRAY or size // shape[0] > LARGEST_STEP:
        return None
    steps = shape[0]
    fewest = math.ceil(steps / max(1, CHUNK_BYTES * steps // size))
    # A few more chunks may divide the steps evenly, so that the last needs no padding.
    lengths = (math.ceil(steps / chunks) for chunks in range(fewest, fewest + min(fewest, 8)))
    return min(lengths, key=lambda length: -steps % length)


class Encoder(NamedTuple):
    """Compresses one array of the record.

    Attributes:
        length: The steps in a chunk.
        is_random: For each byte of a number, whether it is copied as it is. `None` if numbers are not shuffled.
    """

    length: int
    is_random: tuple[bool, ...] | None

    @classmethod
    def fitted(cls, array: np.ndarray, length: int) -> Self:
        """Tries both ways on the first chunk of one episode's array."""
        if array.itemsize == 1:
            return cls(length, (False,))
        planes = _shuffled(array[:length])
        sizes = [len(_deflated(plane)) for plane in planes]
        if len(_deflated(_bytes_of(array[:length]))) <= sum(sizes):
            return cls(length, None)
        return cls(length, tuple(size > 0.98 * planes.shape[1] for size in sizes))

    def __call__(self, array: np.ndarray) -> list[Chunk]:
        """The chunks of one episode's array."""
        return [
            self._encode(array[start : start + self.length]) for start in range(0, len(array), self.length)
        ]

    def _encode(self, steps: np.ndarray) -> Chunk:
        if missing := self.length - len(steps):  # HDF5 stores the last chunk at full size
            steps = np.concatenate([steps, np.zeros((missing, *steps.shape[1:]), steps.dtype)])
        if self.is_random is None:
            data = _bytes_of(steps)
            return Chunk(_zlib_stream([_deflated(data)], data), NOT_SHUFFLED)
        planes = _shuffled(steps)
        blocks = (
            _stored(p) if copy else _deflated(p) for p, copy in zip(planes, self.is_random, strict=True)
        )
        return Chunk(_zlib_stream(blocks, planes), 0)


def decode(chunk: Chunk, length: int, start: int, out: np.ndarray) -> None:
    """Fill `out` with the steps from `start` on, of a chunk that has `length` steps."""
    numbers, size = out[0].size, out.itemsize
    data = np.frombuffer(isal_zlib.decompress(chunk.data, bufsize=length * numbers * size), np.uint8)
    wanted, target = slice(start * numbers, start * numbers + out.size), _bytes_of(out).reshape(-1, size)
    if chunk.filter_mask == NOT_SHUFFLED:
        target[:] = data.reshape(length * numbers, size)[wanted]
    else:
        for place, plane in enumerate(data.reshape(size, length * numbers)):
            target[:, place] = plane[wanted]


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _shuffled(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(_bytes_of(array).reshape(-1, array.itemsize).T)


def _zlib_stream(blocks: Iterable[bytes], content: Any) -> bytes:
    return b"".join([_ZLIB_HEADER, *blocks, _LAST_BLOCK, isal_zlib.adler32(content).to_bytes(4)])


def _stored(data: Any) -> bytes:
    """Deflate blocks that hold these bytes as they are."""
    parts = (
        data[start : start + _LONGEST_STORED_BLOCK] for start in range(0, len(data), _LONGEST_STORED_BLOCK)
    )
    return b"".join(struct.pack("<BHH", 0, len(part), len(part) ^ 0xFFFF) + part.tobytes() for part in parts)


def _deflated(data: Any) -> bytes:
    """Deflate blocks with Huffman codes of their own, which end on a whole byte."""
    # With no history, ISA-L 2.32 hashes the address of its state, and so about one stream in 10,000 differs from run
    # to run. Giving it the first bytes as history keeps shards reproducible.
    history, rest = data[:8], data[8:]
    stream = isal_zlib.compressobj(LEVEL, wbits=-15, zdict=history.tobytes())
    return _stored(history) + stream.compress(rest) + stream.flush(isal_zlib.Z_SYNC_FLUSH)
