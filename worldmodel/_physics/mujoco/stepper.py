"""One step of a model's packed state, under any JAX transformation: in C MuJoCo on a CPU, and in mjx elsewhere.

A derivative is a product with the step's Jacobian, so it works in reverse mode, which mjx's solver does not. The
Jacobian has columns only for the values that vary, and reverse mode stores nothing but the inputs.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from ..impulse.primitive import Kernel
from .model_files import ModelFile
from .packing import Packing, parts


class Stepper:
    """Advances one sample of `model`, which is the file's with the world's options."""

    def __init__(self, file: ModelFile, model: mujoco.MjModel, packing: Packing, *, only_mjx: bool) -> None:
        self._file, self._model, self._packing, self._only_mjx = file, model, packing, only_mjx
        # Programs are found again by the identity of their kernels, so each is made once.
        self._step, self._jacobian = cache(self._make_step), cache(self._make_jacobian)
        if only_mjx or jax.default_backend() != "cpu":
            self._mjx  # noqa: B018  # refuses what mjx cannot run, before anything compiles

    def __call__(self, given: Mapping[str, Array], substeps: int) -> tuple[dict[str, Array], Array]:
        """The parts of the results, and which pairs of bodies touched. `Packing` names the parts."""
        results, touched = self._step(substeps)(
            [jnp.asarray(given[name], float) for name in self._packing.given]
        )
        return parts(results, self._packing.results), touched

    def _make_step(self, substeps: int) -> Callable[[Sequence[Array]], Sequence[Array]]:
        side = len(self._packing.links) + 1
        kernel = self._kernel("step", (substeps,), ((sum(self._packing.results.values()),), (side, side)))
        step = jax.custom_jvp(lambda given: tuple(kernel(jnp.concatenate(given))))

        def derivative(primals: Any, tangents: Any) -> Any:
            (given,), (tangents,) = primals, tangents
            varies = tuple(not isinstance(each, SymbolicZero) and each.size > 0 for each in tangents)
            results, touched = step(given)
            change = jnp.zeros_like(results)
            if any(varies):
                tangent = jnp.concatenate([each for each, used in zip(tangents, varies, strict=True) if used])
                change = jax.checkpoint(partial(_product, self._jacobian(substeps, varies)))(given, tangent)
            return (results, touched), (change, np.zeros(touched.shape, jax.dtypes.float0))

        step.defjvp(derivative, symbolic_zeros=True)
        return step

    def _make_jacobian(self, substeps: int, varies: tuple[bool, ...]) -> Kernel:
        columns = np.flatnonzero(np.repeat(varies, list(self._packing.given.values())))
        return self._kernel(
            "jacobian", (substeps, columns), ((len(columns) * sum(self._packing.results.values()),),)
        )

    def _kernel(self, method: str, settings: tuple[Any, ...], shapes: tuple[tuple[int, ...], ...]) -> Kernel:
        """A method that both back ends have. Neither is made until a program is lowered for it."""

        def on_mjx(given: Array, reversible: bool = False) -> Any:
            return getattr(self._mjx, method)(*settings, given)

        def on_cpu(given: Array) -> Any:
            return getattr(self._c, method)(*settings, given)

        return Kernel(on_mjx, shapes, None if self._only_mjx else on_cpu)

    @cached_property
    def _c(self) -> Any:
        from .c_steps import CStepper  # numba takes a while to import

        return CStepper(self._model, self._packing)

    @cached_property
    def _mjx(self) -> Any:
        from .mjx_linkage import MjxStepper  # and brax longer

        return MjxStepper(self._file, self._model, self._packing)


def _product(jacobian: Kernel, given: Sequence[Array], tangent: Array) -> Array:
    (matrix,) = jacobian(jnp.concatenate(given))
    return jnp.matmul(tangent, matrix.reshape(len(tangent), -1), precision="highest")
