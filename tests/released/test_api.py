"""What programs may rely on. A line of api.txt may gain optional arguments, but may never change otherwise or go.

After a deliberate addition, run this file to write api.txt again.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

import worldmodel
from worldmodel._app.cli import app
from worldmodel._app.config import schema
from worldmodel._runtime.host import HostFunction
from worldmodel_renderers import shapes

PINNED = Path(__file__).with_name("api.txt")
ROOT = Path(__file__).parents[2]
MODULES = [
    "worldmodel",
    *(
        f"worldmodel.{name}"
        for name in (
            "batching",
            "envs",
            "impulse",
            "mechanisms",
            "perception",
            "pose",
            "queries",
            "recordings",
            "store",
        )
    ),
    "worldmodel.inference",
    "worldmodel.inference.smc",
    "worldmodel_renderers",
    "worldmodel_renderers.shapes",
]
MADE_BY_US = {
    "Body",
    "BopDataset",
    "BopImage",
    "Calibration",
    "Clips",
    "Filter",
    "Futures",
    "PosteriorNetwork",
    "Problem",
    "Renderer",
}
NUMPYRO_PROTOCOL = ("arg_constraints", "pytree_", "reparametrized_params")


def public_names():
    for module in map(import_module, MODULES):
        for name in sorted(module.__all__):
            is_repeat = module.__name__ == "worldmodel.inference" and hasattr(worldmodel, name)
            if not inspect.ismodule(value := getattr(module, name)) and not is_repeat:
                yield f"{module.__name__}.{name}", value


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if not p.name.startswith(("_", "self"))]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(plain)))


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("worldmodel")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
    for name in sorted(
        name for name in names if name == "__call__" or not name.startswith(("_", *NUMPYRO_PROTOCOL))
    ):
        value = getattr(cls, name, None)
        yield name + (signature(value) if inspect.isroutine(value) and name not in fields else "")


def config_keys():
    released = {f"{name}Section": schema.PRIMITIVE_SECTIONS.get(name.lower()) for name in shapes.__all__}
    for name, model in (released | vars(schema)).items():
        if (
            inspect.isclass(model)
            and BaseModel in model.__mro__[1:]
            and name[0] != "_"
            and model.model_fields
        ):
            yield f"config {name}: {' '.join(model.model_fields)}"


def commands():
    for name in sorted(name for name in app if not name.startswith("-")):
        arguments = app[name].assemble_argument_collection(default_parameter=app.default_parameter)
        flags = (flag for argument in arguments for flag in argument.names)
        yield f"command {name}: {' '.join(flags)}"


def surface():
    for name, value in public_names():
        if get_args(value) or not callable(value):
            yield name
            continue
        yield name if value.__name__ in MADE_BY_US else name + signature(value)
        if inspect.isclass(value):
            yield from (f"{name}.{member}" for member in members(value))
    yield from (f"worldmodel.host_function().{member}" for member in members(HostFunction))
    yield from config_keys()
    yield from commands()


def test_the_public_names_and_signatures_are_those_pinned():
    assert list(surface()) == PINNED.read_text().splitlines()


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text()
    assert [
        name for name, _ in public_names() if not re.search(rf"`{name.split('.')[-1]}\b", reference)
    ] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
