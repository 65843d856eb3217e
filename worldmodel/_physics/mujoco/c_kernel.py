"""One sample's step in C MuJoCo, as a C function that numba compiles once for every model.

MuJoCo calls it through `mjb_apply`, which turns a fatal error in one sample into a status. Called directly, the library
would end the process. Pointers are passed as integers, and the layout of MuJoCo's structs is read from its own
description of them, so nothing here depends on a version.
"""

import ctypes
from pathlib import Path
from typing import Any

import llvmlite.binding
import mujoco
import numba
import numpy as np
from mujoco.introspect import ast_nodes
from mujoco.introspect.structs import STRUCTS
from numba import carray, types
from numba.extending import intrinsic

from .packing import BODY_RESULTS, GIVEN_STATE, RESULT_STATE

LIBRARY = ctypes.CDLL(str(next(Path(mujoco.__file__).parent.glob("*mujoco.*"))))

# What the kernel is told. `c_steps` fills it in, and `Packing` explains the arrays.
CALL = np.dtype(
    [
        (name, np.intp)
        for name in (
            *("given", "results", "touched", "targets", "applied", "links", "owners", "wrench"),  # addresses
            *("given_size", "result_size", "state_size", "result_state_size", "sensor_size"),
            *("parameters", "inertial_parameters", "bodies", "geoms", "substeps"),
        )
    ]
)

_C_TYPES = {
    "mjtNum": np.float64,
    "mjtSize": np.int64,
    "mjtBool": np.bool_,
    "int": np.intc,
    "size_t": np.uintp,
    "uintptr_t": np.uintp,
    "uint64_t": np.uint64,
}


def _dtype(kind: Any) -> np.dtype:
    if isinstance(kind, ast_nodes.PointerType):
        return np.dtype(np.intp)
    if isinstance(kind, ast_nodes.ArrayType):
        return np.dtype((_dtype(kind.inner_type), kind.extents))
    if kind.name in _C_TYPES:
        return np.dtype(_C_TYPES[kind.name])
    return np.dtype([(field.name, _dtype(field.type)) for field in STRUCTS[kind.name].fields], align=True)


def _function(name: str, *arguments: types.Type) -> Any:
    llvmlite.binding.add_symbol(name, ctypes.cast(LIBRARY[name], ctypes.c_void_p).value)
    return types.ExternalFunction(name, types.void(*arguments))


_ADDRESS, _INT = types.intp, types.intc
mj_setState = _function("mj_setState", _ADDRESS, _ADDRESS, _ADDRESS, _INT)
mj_getState = _function("mj_getState", _ADDRESS, _ADDRESS, _ADDRESS, _INT)
mj_setConst = _function("mj_setConst", _ADDRESS, _ADDRESS)
mj_step = _function("mj_step", _ADDRESS, _ADDRESS)
mj_forward = _function("mj_forward", _ADDRESS, _ADDRESS)
mj_kinematics = _function("mj_kinematics", _ADDRESS, _ADDRESS)
mj_comPos = _function("mj_comPos", _ADDRESS, _ADDRESS)
mj_comVel = _function("mj_comVel", _ADDRESS, _ADDRESS)
mj_contactForce = _function("mj_contactForce", _ADDRESS, _ADDRESS, _INT, _ADDRESS)
mj_objectVelocity = _function("mj_objectVelocity", _ADDRESS, _ADDRESS, _INT, _INT, _ADDRESS, _INT)

_WHOLE_DATA = _dtype(ast_nodes.ValueType("mjData"))
DATA = _WHOLE_DATA[["ncon", "contact", "xpos", "xquat", "sensordata"]]
CONTACT = _dtype(ast_nodes.ValueType("mjContact"))[["frame", "geom", "efc_address"]]
WARNINGS_AT, WARNINGS = _WHOLE_DATA.fields["warning"][1], int(mujoco.mjtWarning.mjNWARNING)  # type: ignore[index]
BODY_FRAME = int(mujoco.mjtObj.mjOBJ_XBODY)


def _to_pointer(_: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(types.voidptr))

    return types.voidptr(_ADDRESS), lower


_pointer: Any = intrinsic(_to_pointer)


@numba.njit
def _floats(address: int, count: int) -> np.ndarray:
    return carray(_pointer(address), count, np.float64)


@numba.njit
def _write_parameters(m: int, d: int, call: Any, values: np.ndarray) -> None:
    """Put the sample's values in the model. Its derived constants follow, if any that they depend on is new."""
    targets = carray(_pointer(call.targets), call.parameters, np.intp)
    for i in range(call.parameters):
        _floats(targets[i], 1)[0] = values[i]
    applied, stale = _floats(call.applied, call.inertial_parameters), False
    for i in range(len(applied)):
        stale |= applied[i] != values[i]
    if stale:
        applied[0] = np.nan  # in case mj_setConst raises an error
        mj_setConst(m, d)
        for i in range(len(applied)):
            applied[i] = values[i]


@numba.njit(error_model="numpy")
def _add_contacts(m: int, d: int, call: Any, bodies: np.ndarray, touched: np.ndarray) -> None:
    """Mark the bodies that touch, and add this substep's share of their mean contact forces."""
    data, wrench = carray(_pointer(d), 1, DATA)[0], _floats(call.wrench, 6)
    owners = carray(_pointer(call.owners), call.geoms + 1, np.intp)
    contacts = carray(_pointer(data.contact), data.ncon, CONTACT)
    for index in range(len(contacts)):
        contact = contacts[index]
        if contact.efc_address < 0:
            continue
        first, second = owners[contact.geom[0]], owners[contact.geom[1]]
        touched[first, second] = True
        mj_contactForce(m, d, index, call.wrench)
        for axis in range(3):
            frame = contact.frame
            force = wrench[0] * frame[axis] + wrench[1] * frame[3 + axis] + wrench[2] * frame[6 + axis]
            if first < call.bodies:
                bodies[first, 13 + axis] -= force / call.substeps
            if second < call.bodies:
                bodies[second, 13 + axis] += force / call.substeps


@numba.njit
def _read_bodies(m: int, d: int, call: Any, bodies: np.ndarray) -> None:
    data = carray(_pointer(d), 1, DATA)[0]
    for body, link in enumerate(carray(_pointer(call.links), call.bodies, np.intp)):
        for i in range(3):
            bodies[body, i] = _floats(data.xpos + 24 * link, 3)[i]
        for i in range(4):
            bodies[body, 3 + i] = _floats(data.xquat + 32 * link, 4)[i]
        mj_objectVelocity(m, d, BODY_FRAME, link, bodies[body, 7:].ctypes.data, 0)


@numba.njit
def _has_warned(counts: np.ndarray) -> bool:
    total = 0
    for count in counts:
        total += count
    return total > len(counts)


def _step(m: int, d: int, sample: int, address: int) -> None:
    call = carray(_pointer(address), 1, CALL)[0]
    given = _floats(call.given + 8 * sample * call.given_size, call.given_size)
    results = _floats(call.results + 8 * sample * call.result_size, call.result_size)
    bodies = carray(
        _pointer(results[call.result_state_size :].ctypes.data), (call.bodies, BODY_RESULTS), np.float64
    )
    side = call.bodies + 1
    touched = carray(_pointer(call.touched + sample * side * side), (side, side), np.bool_)

    results[0] = np.nan  # says that the sample failed, until the state is written over it
    for value in given:
        if not np.isfinite(value):
            return
    # MuJoCo prints the first warning of each kind, and writes it to a file, so start the counts at 1.
    warnings = carray(_pointer(d + WARNINGS_AT), (WARNINGS, 2), np.intc)[:, 1]
    for kind in range(WARNINGS):
        warnings[kind] = 1
    _write_parameters(m, d, call, given[call.state_size :])
    mj_setState(m, d, given.ctypes.data, GIVEN_STATE)
    for _ in range(call.substeps):
        mj_step(m, d)
        if _has_warned(warnings):
            return
        _add_contacts(m, d, call, bodies, touched)

    # mj_step leaves the poses and sensors one substep behind the state.
    if call.sensor_size:
        mj_forward(m, d)
    else:
        mj_kinematics(m, d)
        mj_comPos(m, d)
        mj_comVel(m, d)
    _read_bodies(m, d, call, bodies)
    for i, value in enumerate(_floats(carray(_pointer(d), 1, DATA)[0].sensordata, call.sensor_size)):
        results[call.result_size - call.sensor_size + i] = value
    if not _has_warned(warnings):
        mj_getState(m, d, results.ctypes.data, RESULT_STATE)


def _compiled() -> Any:
    # The name keys numba's cache, which would not notice that a constant from another file had changed.
    _step.__qualname__ += f"_{mujoco.mj_version()}_{GIVEN_STATE}_{RESULT_STATE}_{BODY_RESULTS}"
    signature = types.void(_ADDRESS, _ADDRESS, _INT, _ADDRESS)
    try:
        return numba.cfunc(signature, cache=True)(_step)
    except RuntimeError:  # no folder is writable
        return numba.cfunc(signature)(_step)


step_sample = _compiled()
