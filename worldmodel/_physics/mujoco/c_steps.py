"""Steps a batch of packed samples in C MuJoCo, on every free core, and differentiates it by finite differences.

Each thread has one model and one mjData, and the kernel writes each sample's values into them in place. Nothing that
affects a result is kept between samples, so a sample depends on its own vector alone.
"""

import copy
import ctypes
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import mujoco
import numpy as np
from jaxtyping import Array

from worldmodel_renderers import _numba

from ...batching import host_function
from .c_kernel import CALL, LIBRARY, step_sample
from .packing import GIVEN_STATE, RESULT_STATE, Packing

SLICE = 256  # the most samples in one call of the library

# Work is counted in substeps times degrees of freedom. Less than this takes less time to do than to hand to a thread.
RUN = 128

# The fields of mjModel that its derived constants depend on. `parameters` puts them first.
INERTIAL = ("body_mass", "body_ipos", "body_iquat", "body_inertia", "dof_armature")

# A value x moves by STEP * max(|x|, its typical size). That is 1 unless it is listed here. MuJoCo takes an inertial
# frame within 1e-6 of the body's to be the body's, so those must move by more.
STEP = 1e-6
TYPICAL = {
    "body_mass": 0.0,
    "body_inertia": 0.0,
    "body_ipos": 3.0,
    "body_iquat": 3.0,
    "dof_armature": 1e-3,
    "dof_damping": 1e-2,
    "dof_frictionloss": 1e-2,
}


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, LIBRARY))


_ADDRESS, _INT = ctypes.c_void_p, ctypes.c_int
_make_batch = _function("mjb_makeBatch", _ADDRESS, _ADDRESS, _INT, _ADDRESS, ctypes.c_char_p, _INT)
_delete_batch = _function("mjb_deleteBatch", None, _ADDRESS)
_set_models = _function("mjb_setModels", None, _ADDRESS, _ADDRESS)
_apply = _function("mjb_apply", _INT, _ADDRESS, _ADDRESS, _INT, _ADDRESS, _ADDRESS, _INT)
_error = _function("mjb_error", ctypes.c_char_p, _ADDRESS, _INT)


class CStepper:
    """Advances samples by `substeps`. With none, it only finds the bodies' motion and the sensors' readings."""

    def __init__(self, model: mujoco.MjModel, packing: Packing) -> None:
        self._model, self._packing = copy.copy(model), packing
        self._model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)
        self._result_size, self._side = sum(packing.results.values()), len(packing.links) + 1
        self._typical = np.repeat(
            [TYPICAL.get(name, 1.0) for name in packing.given], list(packing.given.values())
        )
        self._idle: list[_Simulator] = []

    def step(self, substeps: int, given: Array) -> tuple[Array, Array]:
        """The results (samples, size), and which pairs of bodies touched, with the ground as the last body."""

        def work(simulator: _Simulator, rows: np.ndarray, results: np.ndarray, touched: np.ndarray) -> None:
            results[:], touched[:] = simulator(rows, substeps)

        touched = jax.ShapeDtypeStruct((self._side, self._side), bool)
        shapes = jax.ShapeDtypeStruct((self._result_size,), given.dtype), touched
        return self._on_host(work, given, shapes, substeps, runs=1)  # type: ignore[no-any-return]

    def jacobian(self, substeps: int, columns: np.ndarray, given: Array) -> tuple[Array]:
        """The derivatives of the results by the given values at `columns`, as (samples, columns × results).

        They are forward differences in float64, as in `mjd_transitionFD`, which covers only the state and the controls.
        Forward ones stay within bounds, such as a friction of 0, and take half the time of central ones.
        """
        moved = np.arange(1, len(columns) + 1)

        def work(simulator: _Simulator, rows: np.ndarray, derivatives: np.ndarray) -> None:
            steps = STEP * np.maximum(abs(rows[:, columns]), self._typical[columns], dtype=float)
            trials = np.repeat(rows[:, None].astype(float), len(columns) + 1, axis=1)
            trials[:, moved, columns] += steps
            results = simulator(trials.reshape(-1, rows.shape[1]), substeps)[0].reshape(*trials.shape[:2], -1)
            derivatives[:] = ((results[:, 1:] - results[:, :1]) / steps[..., None]).reshape(len(rows), -1)

        shape = jax.ShapeDtypeStruct((len(columns) * self._result_size,), given.dtype)
        return self._on_host(work, given, (shape,), substeps, runs=len(columns) + 1)  # type: ignore[no-any-return]

    def _on_host(self, work: Any, given: Array, shapes: Any, substeps: int, runs: int) -> Any:
        """Call `work` with slices of the batch and of its results. Each sample costs it `runs` simulations."""
        least = max(RUN // (runs * max(substeps, 1) * self._model.nv), 1)

        def physics(given: np.ndarray, out: tuple[np.ndarray, ...]) -> None:
            def thread(slices: Iterator[slice]) -> None:
                with self._simulator() as simulator:
                    for part in slices:
                        work(simulator, given[part], *(array[part] for array in out))

            _numba.in_parallel(thread, len(given), least=least, longest=max(SLICE // runs, 1))

        return jax.vmap(host_function(physics, shapes, batched=True, in_place=True))(given)

    @contextmanager
    def _simulator(self) -> Iterator["_Simulator"]:
        try:
            simulator = self._idle.pop()
        except IndexError:
            simulator = _Simulator(self._model, self._packing)
        yield simulator
        self._idle.append(simulator)


class _Simulator:
    """A copy of the model, and an mjData, for one thread at a time."""

    def __init__(self, model: mujoco.MjModel, packing: Packing) -> None:
        self._model = model = copy.copy(model)
        message, one_thread = ctypes.create_string_buffer(1000), np.array([1, 0], np.intc)
        self._batch = _make_batch(model._address, SLICE, one_thread.ctypes.data, message, len(message))
        if not self._batch:
            raise ValueError(f"MuJoCo cannot run this model in a batch: {message.value.decode()}")
        weakref.finalize(self, _delete_batch, self._batch).atexit = False  # a thread may still be stepping
        self._models, self._ids = np.full(SLICE, model._address, np.uintp), np.arange(SLICE, dtype=np.intc)
        _set_models(self._batch, self._models.ctypes.data)

        targets = [
            getattr(model, field).ctypes.data + 8 * indices for field, indices in packing.entries.items()
        ]
        self._arrays = {
            "targets": np.concatenate(targets).astype(np.intp),  # the address of each parameter in the model
            "applied": np.full(
                sum(packing.given[field] for field in INERTIAL), np.nan
            ),  # at the last mj_setConst
            "links": packing.links.astype(np.intp),
            "owners": packing.owners.astype(np.intp),
            "wrench": np.zeros(6),
        }
        self._result_size, self._side = sum(packing.results.values()), len(packing.links) + 1
        values = {name: array.ctypes.data for name, array in self._arrays.items()} | {
            "given_size": sum(packing.given.values()),
            "result_size": self._result_size,
            "state_size": mujoco.mj_stateSize(model, GIVEN_STATE),
            "result_state_size": mujoco.mj_stateSize(model, RESULT_STATE),
            "sensor_size": model.nsensordata,
            "parameters": len(self._arrays["targets"]),
            "inertial_parameters": len(self._arrays["applied"]),
            "bodies": len(packing.links),
            "geoms": model.ngeom,
        }
        self._call = np.array([tuple(values.get(name, 0) for name in CALL.names or ())], CALL)
        self._arguments = step_sample.address, self._call.ctypes.data, 0

    def __call__(self, given: np.ndarray, substeps: int) -> tuple[np.ndarray, np.ndarray]:
        """The results, which are all NaN for a sample that diverged, and the pairs that touched."""
        given, call = np.ascontiguousarray(given, float), self._call
        results = np.zeros((len(given), self._result_size))
        touched = np.zeros((len(given), self._side, self._side), bool)
        call["substeps"] = substeps
        for start in range(0, len(given), SLICE):
            for name, array in (("given", given), ("results", results), ("touched", touched)):
                call[name] = array[start:].ctypes.data
            count = min(len(given) - start, SLICE)
            if _apply(self._batch, self._ids.ctypes.data, count, *self._arguments):
                cause = next(filter(None, (_error(self._batch, sample) for sample in range(count))))
                warnings.warn(f"MuJoCo stopped a sample, which now holds NaN: {cause.decode()}", stacklevel=1)
        results[~(abs(results) < mujoco.mjMAXVAL).all(axis=1)] = np.nan
        return results, touched
