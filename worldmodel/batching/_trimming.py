"""Cut the padding from the results of a ragged batch.

A length alone does not say whether an axis was padded: a result of shape (4, 4) may hold four quaternions. So the
function is traced at other lengths too, to see which axes follow them.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

import jax
from jax.tree_util import keystr

from .._runtime.arguments import Constants, is_array, split
from .._runtime.samples import numbers_as_arrays

Lengths = tuple[int, ...]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Outline:
    """A result with no values: its structure, and the path and shape of each of its arrays."""

    constants: Constants
    paths: tuple[str, ...]
    shapes: tuple[Lengths, ...]

    @classmethod
    def of(cls, result: Any, batch_axes: int = 0) -> "Outline":
        result = numbers_as_arrays(result)
        arrays = {keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(result) if is_array(leaf)}
        return cls(
            split(result)[0], tuple(arrays), tuple(leaf.shape[batch_axes:] for leaf in arrays.values())
        )


class Trimmer:
    """Gives each item of a padded batch the result that it would have had alone.

    Args:
        stacked: The batch's results.
        padded: The length of each dimension in the batch.
        real: The lengths that its items had before.
        outline: Traces the function at some lengths.
    """

    def __init__(
        self, stacked: Any, padded: Lengths, real: Set[Lengths], outline: Callable[[Lengths], Outline]
    ) -> None:
        self._whole, self._padded = Outline.of(stacked, batch_axes=1), padded
        self._arrays = dict(zip(self._whole.paths, split(stacked)[1], strict=True))
        self._follows = self._following_axes(real, outline)
        self._cuts = {}
        for lengths in real:
            wanted = self._resized(lengths) if self._follows is not None else self._checked(outline, lengths)
            cuts = [tuple(map(slice, shape)) for shape in wanted.shapes]
            self._cuts[lengths] = (
                wanted.constants,
                list(zip(map(self._arrays.get, wanted.paths), cuts, strict=True)),
            )

    def result(self, row: int, lengths: Lengths) -> Any:
        constants, cuts = self._cuts[lengths]
        return constants.join([array[row, *cut] for array, cut in cuts])  # type: ignore[index]

    def _following_axes(
        self, real: Set[Lengths], outline: Callable[[Lengths], Outline]
    ) -> dict[tuple[str, int], int] | None:
        """The dimension of each padded axis, from one trace for each dimension. `None` if more than shapes change."""
        follows: dict[tuple[str, int], int] = {}
        for dimension, size in enumerate(self._padded):
            shorter = {lengths[dimension] for lengths in real} - {size}
            if not shorter:
                continue
            # A function that takes a mask need not work on no rows at all.
            other = min(shorter - {0}, default=size - 1 or 2)
            probe = self._checked(outline, (*self._padded[:dimension], other, *self._padded[dimension + 1 :]))
            if probe.constants != self._whole.constants:
                return None
            for path, shape, whole in zip(probe.paths, probe.shapes, self._whole.shapes, strict=True):
                follows |= {
                    (path, axis): dimension for axis in range(len(shape)) if shape[axis] != whole[axis]
                }
        return follows

    def _resized(self, lengths: Lengths) -> Outline:
        follows, whole = self._follows or {}, self._whole
        shapes = tuple(
            tuple(
                lengths[follows[path, axis]] if (path, axis) in follows else n for axis, n in enumerate(shape)
            )
            for path, shape in zip(whole.paths, whole.shapes, strict=True)
        )
        return Outline(whole.constants, whole.paths, shapes)

    def _checked(self, outline: Callable[[Lengths], Outline], lengths: Lengths) -> Outline:
        """The outline at these lengths, if the padded result holds it with the padding at the ends of its axes."""
        wanted, changes = outline(lengths), set(zip(lengths, self._padded, strict=True))
        for path, shape in zip(wanted.paths, wanted.shapes, strict=True):
            whole = self._arrays[path].shape[1:] if path in self._arrays else None
            if (
                whole is None
                or len(whole) != len(shape)
                or not all(a == b or (a, b) in changes for a, b in zip(shape, whole, strict=True))
            ):
                short, long = next(pair for pair in changes if pair[0] != pair[1])
                raise ValueError(
                    f"result{path} has shape {shape} for {short} rows, but "
                    f"{'is missing' if whole is None else whole} for {long}, so its padding cannot be cut off. "
                    "Return one row for each row of the item, or take no mask."
                )
        return wanted
