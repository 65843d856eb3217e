"""Choose the few lengths to which a ragged batch is padded."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._runtime import checks

# A class is not worth compiling if doing without it adds less than this share to the rows of the batch.
WORTHWHILE = 0.1
MOST_CLASSES = 6


def padded_lengths(lengths: Sequence[int], sizes: Sequence[int] | None) -> list[int]:
    """For each length, the least of `sizes` that holds it. By default they are chosen to suit the lengths."""
    classes = np.array(sizes or _classes(np.asarray(lengths)))
    if max(lengths) > classes[-1]:
        raise ValueError(f"an item has {max(lengths)} rows, but sizes ends at {classes[-1]}")
    return classes[np.searchsorted(classes, lengths)].tolist()


def checked_sizes(sizes: Any) -> list[int]:
    if not np.iterable(sizes) or not (sizes := list(sizes)):
        raise ValueError(f"sizes must be a list of lengths, such as [4, 20], not {sizes!r}")
    return sorted({checks.count("each of sizes", size) for size in sizes})


def _classes(lengths: np.ndarray) -> list[int]:
    """Powers of two and the greatest length, less those that save little."""
    longest = max(int(lengths.max()), 1)
    classes = [2**power for power in range((longest - 1).bit_length())] + [longest]
    while len(classes) > 1:
        members = np.bincount(np.searchsorted(classes, lengths), minlength=len(classes))
        saved = members[:-1] * np.diff(classes)
        if len(classes) <= MOST_CLASSES and saved.min() > WORTHWHILE * lengths.sum():
            break
        del classes[saved.argmin()]
    return classes
