"""The keys of a config and their types. The classes that they build check the values' ranges."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_type_hints

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, create_model, model_validator
from pydantic_core import PydanticCustomError

from worldmodel_renderers.shapes._base import PRIMITIVES

from ..._geometry.bodies import Body
from ..._geometry.bodies.body import up_axis
from ..._geometry.camera import Camera
from ..._runtime import checks
from ..._world import World

Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Whole = Annotated[int, Field(strict=True)]
Triple = Annotated[list[Number], Field(min_length=3, max_length=3)]


class Section(BaseModel):
    """A mapping whose keys are known."""

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and cls.model_config["extra"] == "forbid":
            for key in data:
                if key not in cls.model_fields:
                    hint = (
                        checks.choices(key, cls.model_fields)
                        if cls.model_fields
                        else "None is expected here."
                    )
                    raise PydanticCustomError(
                        "unknown_key", "unknown key. {hint}", {"key": key, "hint": hint}
                    )
        return {} if data is None else data


class _BodySection(Section):
    shape: str
    mass: Number | None = None
    center_of_mass: Triple | None = None
    friction: Number = 0.5
    rolling_friction: Number = 0.0
    restitution: Number = 0.0
    color: Triple | None = None
    fixed: bool = False
    actuated: bool = False


class _PrimitiveSection(_BodySection):
    def build(self, name: str) -> Body:
        properties = self.model_dump(exclude={"shape"})
        dimensions = {
            key: properties.pop(key) for key in list(properties) if key not in _BodySection.model_fields
        }
        return Body(name, PRIMITIVES[self.shape](**dimensions), **properties)


def _primitive_section(name: str, kind: Any) -> type[_PrimitiveSection]:
    """Its keys are the fields of the shape's dataclass."""
    types = get_type_hints(kind)
    keys: dict[str, Any] = {"shape": (Literal[name], ...)}
    for field in dataclasses.fields(kind):
        default = ... if field.default is dataclasses.MISSING else field.default
        keys[field.name] = ({float: Number, int: Whole}.get(types[field.name], Triple), default)
    return create_model(f"{kind.__name__}Section", __base__=_PrimitiveSection, **keys)


PRIMITIVE_SECTIONS = {name: _primitive_section(name, kind) for name, kind in PRIMITIVES.items()}


class MeshSection(_BodySection):
    shape: Literal["mesh"]
    path: Path
    scale: Number = 1.0
    up: Literal["z", "y"] = Field(default_factory=lambda keys: up_axis(keys.get("path", Path())))
    center: bool = False
    concave: bool = True

    def build(self, name: str) -> Body:
        return Body.mesh(name, **self.model_dump(exclude={"shape"}))


class WorldSection(Section):
    dt: Number = 0.04
    floor: bool = True
    physics: str = "impulse"
    gravity: Number | Triple = 9.81

    def build(self, bodies: list[Body]) -> World:
        return World(bodies, **self.model_dump())


class ModelSection(Section):
    model: Path
    dt: Number = 0.04
    floor: bool = True
    free_root: bool | None = None

    def build(self, bodies: list[Body]) -> World:
        return World.load(
            self.model, dt=self.dt, floor=self.floor, bodies=bodies, free_root=bool(self.free_root)
        )


class _CameraSection(Section):
    width: Whole = 64
    height: Whole = 64
    near: Number = 0.01
    far: Number = 100.0


class AimedCameraSection(_CameraSection):
    eye: Triple = Field(default=[0.0, -1.6, 1.1])
    target: Triple = Field(default=[0.0, 0.0, 0.1])
    fov: Number = 45.0

    def build(self) -> Camera:
        return Camera.look_at(**self.model_dump())


class CalibratedCameraSection(_CameraSection):
    fx: Number
    fy: Number
    cx: Number
    cy: Number
    pose: list[Number] = Field(default=[0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0])

    def build(self) -> Camera:
        return Camera(**self.model_dump())


def _has_key(*keys: str) -> Discriminator:
    """Tells two forms of a section apart by whether it has any of these keys."""

    def form(section: Any) -> str:
        given = dict(section) if isinstance(section, dict | Section) else {}
        return "with" if given.keys() & keys else "without"

    return Discriminator(form)


if TYPE_CHECKING:
    BodySection = _PrimitiveSection | MeshSection
else:
    BodySection = Annotated[Union[*PRIMITIVE_SECTIONS.values(), MeshSection], Field(discriminator="shape")]


class Stage(Section):
    """What the configs of episodes and of experiments share."""

    bodies: dict[str, BodySection | None] = {}
    world: Annotated[
        Annotated[ModelSection, Tag("with")] | Annotated[WorldSection, Tag("without")], _has_key("model")
    ] = WorldSection()
    camera: Annotated[
        Annotated[CalibratedCameraSection, Tag("with")] | Annotated[AimedCameraSection, Tag("without")],
        _has_key("fx", "fy", "cx", "cy"),
    ] = AimedCameraSection()
    renderer: str = "raster"
    renderer_options: dict[str, Any] = {}
    channels: list[str] = ["depth", "segmentation"]
    parameters: dict[str, Any] = {}


class Config(Stage):
    """A config for `worldmodel simulate`."""

    episode: str


class ExperimentConfig(Stage):
    """A config for `worldmodel run`. The method's class and the function check the keys of `method` and `data`."""

    format_version: Literal[1] = 1
    experiment: str
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 0
    method: dict[str, Any] | None = None
    data: dict[str, Any] | None = None
    sweep: dict[str, Any] | None = None
