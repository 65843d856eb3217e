"""How numba compiles the formulas: a vector type that lives in one SIMD register, and tables of tuples in raw memory.

It uses numba's private API, so check it before raising numba's upper bound in pyproject.toml.
"""

import inspect
import operator
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import (
    AbstractTemplate,
    AttributeTemplate,
    ConcreteTemplate,
    infer_getattr,
    infer_global,
)
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    models,
    overload,
    register_jitable,
    register_model,
)

from worldmodel_renderers._numba import entry_points

from .. import formulas
from ..formulas import bodies, contacts, operations, packing, points, separation, shapes, timing, vectors

Item = TypeVar("Item")

# Kernels allocate nothing, so they can do without reference counts, which threads would contend for.
OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"contract"},
    "_nrt": False,
    "no_cfunc_wrapper": True,
}
inner = register_jitable(**OPTIONS)
inlined = register_jitable(forceinline=True, **OPTIONS)

_SOURCES = [  # no `__init__.py` holds compiled code
    path for folder in (formulas.__file__, __file__) for path in sorted(Path(folder).parent.glob("[!_]*.py"))
]
kernel = entry_points(_SOURCES, OPTIONS)

ALIGNMENT = 64  # bytes


class _VectorType(types.Type):
    """Three doubles and a fourth lane, whose value is never read."""


class _TableType(types.CPointer):
    """Unlike a plain pointer, it converts flags to and from the bytes that hold them."""


class Rows(typing.NamedTuple):
    """`operations.Rows`, in memory that is aligned for vectors."""

    data: Any
    size: int


VECTOR, SCALAR = _VectorType("Vector"), types.float64
_LANES, _INT = ir.VectorType(ir.DoubleType(), 4), ir.IntType(32)
_FIELDS = {
    "scalar": SCALAR,
    "flag": types.boolean,
    "index": types.int64,
    "vector": VECTOR,
    "rows": types.NamedTuple([types.CPointer(VECTOR), types.int64], Rows),
}
register_model(_VectorType)(lambda manager, vector: models.PrimitiveModel(manager, vector, _LANES))
register_model(_TableType)(models.PointerModel)


@lower_builtin(operator.getitem, _TableType, types.Integer)
def _read(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return context.unpack_value(builder, signature.return_type, builder.gep(args[0], [args[1]]))


@lower_builtin(operator.setitem, _TableType, types.Integer, types.Any)
def _write(context: Any, builder: Any, signature: Any, args: Any) -> None:
    context.pack_value(builder, signature.args[2], args[2], builder.gep(args[0], [args[1]]))


class Table(Generic[Item]):
    """An array of numbers, vectors or named tuples, with no bounds. Each subclass stands for one length."""

    def __getitem__(self, index: int) -> Item:
        raise NotImplementedError

    def __setitem__(self, index: int, value: Item) -> None:
        raise NotImplementedError


def allocator(tables: type, lengths: tuple[type, ...]) -> Any:
    """A compiled function that lays out in memory the tables that a class declares.

    It takes an address and a tuple with each of the `lengths`, and gives an instance and the address of its end. The
    instance is a pointer to the tables' addresses, since passing them all to a function would take longer than most
    functions do.
    """
    hints = typing.get_type_hints(tables, include_extras=True)
    fields = {name: _TableType(_type_of(typing.get_args(hint)[0])) for name, hint in hints.items()}
    kind = type(tables.__name__, (types.Type,), {})
    instance, word = kind(tables.__name__), ir.IntType(64)
    register_model(kind)(
        lambda manager, instance: models.PrimitiveModel(manager, instance, word.as_pointer())
    )
    infer_getattr(
        type("Fields", (AttributeTemplate,), {"key": kind, "generic_resolve": lambda *args: fields[args[2]]})
    )

    @lower_getattr_generic(kind)
    def field(context: Any, builder: Any, _: Any, addresses: Any, name: str) -> Any:
        address = builder.load(builder.gep(addresses, [word(list(fields).index(name))]))
        return builder.inttoptr(address, context.get_value_type(fields[name]))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addresses = cgutils.alloca_once(builder, word, len(fields))
        end = args[0]
        for index, (hint, table) in enumerate(zip(hints.values(), fields.values(), strict=True)):
            count = builder.extract_value(args[1], lengths.index(typing.get_origin(hint)))
            start = builder.and_(builder.add(end, word(ALIGNMENT - 1)), word(-ALIGNMENT))
            builder.store(start, builder.gep(addresses, [word(index)]))
            size = context.get_abi_sizeof(context.get_data_type(table.dtype))
            end = builder.add(start, builder.mul(count, word(size)))
        return context.make_tuple(builder, signature.return_type, [addresses, end])

    signature = types.Tuple([instance, types.int64])(types.int64, types.UniTuple(types.int64, len(lengths)))
    return intrinsic(lambda _, address, lengths: (signature, emit))


def _vectors_at(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], _LANES.as_pointer())

    return types.CPointer(VECTOR)(types.int64), emit


vectors_at: Any = intrinsic(_vectors_at)


def _type_of(hint: Any) -> Any:
    if typing.get_origin(hint) is typing.Annotated:
        return _FIELDS[hint.__metadata__[0]]
    fields = typing.get_type_hints(hint, include_extras=True).values()
    return types.BaseTuple.from_types([_type_of(field) for field in fields], hint)


def _define(function: Any, emit: Callable[..., Any], *cases: Any) -> None:
    """Give a function machine code for these signatures. `emit` takes a builder and the operands."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if VECTOR in signature.args:
            args = [_spread(builder, x) if x.type == _LANES.element else x for x in args]
        return emit(builder, *args)

    infer_global(function)(type(function.__name__, (ConcreteTemplate,), {"cases": cases}))
    for case in cases:
        lower_builtin(function, *case.args)(lower)


def _shuffle(builder: Any, a: Any, *lanes: int) -> Any:
    return builder.shuffle_vector(a, a, ir.VectorType(_INT, 4)(list(lanes)))


def _spread(builder: Any, x: Any) -> Any:
    return _shuffle(builder, builder.insert_element(_LANES(None), x, _INT(0)), 0, 0, 0, 0)


def _like(builder: Any, x: Any, value: float) -> Any:
    return _LANES([value] * 4) if x.type == _LANES else x.type(value)


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, *args: getattr(builder, name)(*args, flags=["contract"])


_add, _subtract, _multiply = map(_arithmetic, ("fadd", "fsub", "fmul"))


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, x: Any) -> Any:
        suffix = "v4f64" if x.type == _LANES else "f64"
        signature = ir.FunctionType(x.type, [x.type])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}"), [x]
        )

    return emit


def _vector(builder: Any, *components: Any) -> Any:
    result = _LANES(None)
    for lane, component in enumerate(components):
        result = builder.insert_element(result, component, _INT(lane))
    return result


def _dot(builder: Any, a: Any, b: Any) -> Any:
    product = builder.fmul(a, b)
    x, y, z = (builder.extract_element(product, _INT(lane)) for lane in range(3))
    return builder.fadd(builder.fadd(x, y), z)


def _roll(builder: Any, a: Any) -> Any:
    return _shuffle(builder, a, 1, 2, 0, 3)


def _cross(builder: Any, a: Any, b: Any) -> Any:
    ahead, behind = _multiply(builder, a, _roll(builder, b)), _multiply(builder, _roll(builder, a), b)
    return _roll(builder, _subtract(builder, ahead, behind))


def _sign(builder: Any, x: Any) -> Any:
    negative = builder.fcmp_ordered("<", x, _like(builder, x, 0.0))
    return builder.select(negative, _like(builder, x, -1.0), _like(builder, x, 1.0))


def _second_if(comparison: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, b, a), b, a)


_MIXED = VECTOR(VECTOR, VECTOR), VECTOR(VECTOR, SCALAR), VECTOR(SCALAR, VECTOR)
_UNARY, _BINARY = (SCALAR(SCALAR), VECTOR(VECTOR)), (SCALAR(SCALAR, SCALAR), VECTOR(VECTOR, VECTOR))
_define(operator.add, _add, *_MIXED)
_define(operator.sub, _subtract, *_MIXED)
_define(operator.mul, _multiply, *_MIXED)
_define(operator.truediv, _arithmetic("fdiv"), *_MIXED)
_define(operator.neg, _arithmetic("fneg"), VECTOR(VECTOR))
_define(
    operator.getitem, lambda builder, a, lane: builder.extract_element(a, lane), SCALAR(VECTOR, types.int64)
)
_define(operations.vector, _vector, VECTOR(SCALAR, SCALAR, SCALAR))
_define(operations.dot, _dot, SCALAR(VECTOR, VECTOR))
_define(operations.cross, _cross, VECTOR(VECTOR, VECTOR))
_define(operations.roll, _roll, VECTOR(VECTOR))
_define(operations.sqrt, _llvm("sqrt"), *_UNARY)
_define(operations.absolute, _llvm("fabs"), *_UNARY)
_define(operations.sin, _llvm("sin"), SCALAR(SCALAR))
_define(operations.cos, _llvm("cos"), SCALAR(SCALAR))
_define(operations.sign, _sign, *_UNARY)
_define(operations.minimum, _second_if("<"), *_BINARY)
_define(operations.maximum, _second_if(">"), *_BINARY)


@infer_global(operations.where)
class _Where(AbstractTemplate):
    def generic(self, args: Any, _: Any) -> Any:
        common = self.context.unify_types(*args[1:])
        return common and common(types.boolean, common, common)


lower_builtin(operations.where, types.boolean, types.Any, types.Any)(
    lambda context, builder, signature, args: builder.select(*args)
)


def _implement(function: Any) -> Callable[[Any], Any]:
    options: Any = OPTIONS | {"forceinline": True}
    return overload(function, jit_options=options, strict=False)


@_implement(operations.when)
def _when(*_: Any) -> Any:
    return lambda condition, function, otherwise, *args: function(*args) if condition else otherwise


@_implement(operations.shortcut)
def _shortcut(*_: Any) -> Any:
    return lambda applies, quick, general, *args: quick(*args) if applies else general(*args)


@_implement(operations.fold)
def _fold(*_: Any) -> Any:
    def fold(count: int, function: Any, state: Any, *args: Any) -> Any:
        for index in range(count):
            state = function(index, state, *args)
        return state

    return fold


@_implement(operations.repeat)
def _repeat(*_: Any) -> Any:
    def repeat(function: Any, state: Any, *args: Any) -> Any:
        while state.going:
            state = function(state, *args)
        return state

    return repeat


@_implement(operations.row)
def _row(rows: Any, _: Any) -> Any:
    return (
        (lambda rows, index: rows.data[index]) if rows == _FIELDS["rows"] else lambda rows, index: rows[index]
    )


@_implement(operations.furthest)
def _furthest(*_: Any) -> Any:
    def furthest(rows: Rows, direction: Any) -> int:
        best, most = 0, -1e300
        for index in range(rows.size):
            along = operations.dot(rows.data[index], direction)
            if along > most:
                best, most = index, along
        return best

    return furthest


for _module in bodies, contacts, packing, points, separation, shapes, timing, vectors:
    for _, _formula in inspect.getmembers(_module, inspect.isfunction):
        if _formula.__module__ == _module.__name__:
            inlined(_formula)
