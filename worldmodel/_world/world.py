"""The static part of a simulation."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._geometry.bodies import Body
from .._geometry.camera import Camera
from .._geometry.scene import Scene
from .._geometry.scene_dict import scene_fields
from .._physics import Linkage, Physics, free_body_physics, load_linkage
from .._runtime import checks
from .._runtime.arguments import is_tracing
from .._runtime.notebook import table
from .._runtime.programs import cached
from .scene_values import PerBody, build_scene, checked_array, moving_fixed_bodies
from .separation import lift_apart

MAX_BODIES = 1000

DT_ROUNDING = 1e-3  # the share by which an interval may exceed `dt`, as a difference of two timestamps can


@dataclass(frozen=True, eq=False)
class World:
    """Bodies, and the physics that moves them. It is static: whatever varies by sample is in a `Scene`.

    Attributes:
        bodies: Their order is that of every array in a scene, and of the labels in a segmentation.
        dt: Seconds per step.
        floor: Whether the plane z = 0 is solid and drawn.
        physics: The pipeline: "impulse", "mjx", "spring", "positional" or "generalized". A loaded model has "mujoco"
            or "mjx".
        gravity: In m/s², as one number for straight down, or as a vector.
    """

    bodies: Sequence[Body]
    _: KW_ONLY
    dt: float = 0.04
    floor: bool = True
    physics: str = "impulse"
    gravity: float | Sequence[float] = 9.81
    _linkage: Linkage | None = field(default=None, repr=False)
    _physics: Physics = field(init=False, repr=False)
    _changes: Callable[[Scene, jax.Array, jax.Array | None], dict[str, Any]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        bodies, dt = _checked_bodies(self.bodies), checks.positive("dt", self.dt)
        if not np.iterable(self.gravity):
            gravity = (0.0, 0.0, -checks.number("gravity", self.gravity))
            if gravity[2] > 0:
                warnings.warn(f"one number is gravity downwards, so {self.gravity} pulls up", stacklevel=3)
        else:
            gravity = checks.triple("gravity", self.gravity)
        for name, value in {"bodies": bodies, "dt": dt, "gravity": gravity}.items():
            object.__setattr__(self, name, value)
        if self._linkage is not None:
            object.__setattr__(self, "_linkage", self._matching_linkage(self._linkage))
        else:
            _refuse_links(bodies)
        if self._linkage is None and is_tracing():
            # An episode makes this world whenever it is traced. With the same physics, it has the same trace.
            key = "physics", self.physics, bodies, dt, gravity, self.floor, jax.enable_x64.value
            physics, changes = cached(key, self._make_physics)
        else:
            physics, changes = self._make_physics()
        object.__setattr__(self, "_physics", physics)
        object.__setattr__(self, "_changes", changes)

    def _matching_linkage(self, linkage: Linkage) -> Linkage:
        """`dataclasses.replace` passes on a loaded model's physics, which must follow the new fields."""
        if self.names != (names := tuple(body.name for body in linkage.bodies)):
            raise ValueError(
                f"the bodies of this loaded model are {names}, not {self.names}. Add others with "
                "World.load(path, bodies=[...])."
            )
        gravity: Any = self.gravity
        return linkage.replace(dt=self.dt, gravity=gravity, floor=self.floor, physics=self.physics)

    def _make_physics(self) -> tuple[Physics, Callable[..., dict[str, Any]]]:
        """The physics, and a function that gives the fields of a scene that one step changes."""
        gravity: Any = self.gravity
        physics = self._linkage or free_body_physics(
            self.physics, self.bodies, dt=self.dt, gravity=gravity, floor=self.floor
        )

        def changes(scene: Scene, force: jax.Array, interval: jax.Array | None) -> dict[str, Any]:
            after = physics.step(scene, force, interval)
            if interval is not None:
                after = after.replace(pose=jnp.where(self._is_in_range(interval), after.pose, jnp.nan))
            values = {f.name: getattr(after, f.name) for f in fields(Scene)}
            return {name: value for name, value in values.items() if value is not getattr(scene, name)}

        # Only what changes passes through jit, so that `rollout` can see what stays the same.
        return physics, jax.jit(changes)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        dt: float = 0.04,
        floor: bool = True,
        bodies: Sequence[Body] = (),
        free_root: bool = False,
        physics: str = "mujoco",
    ) -> Self:
        """A world from an MJCF or URDF file, with its joints, actuators, cameras, sites and sensors.

        Args:
            path: The file. Each link that has a shape or a joint becomes a body.
            dt: Seconds per step, which is made of substeps no longer than the file's own.
            floor: Add a floor, if the model has no ground of its own.
            bodies: Free or fixed bodies to put beside the model. They come after its links.
            free_root: Let the root of a URDF move, as a robot that walks must.
            physics: "mujoco" is C MuJoCo on a CPU and mjx on any other device. "mjx" is mjx on all.
        """
        added = () if isinstance(bodies, Sequence) and not bodies else _checked_bodies(bodies)
        _refuse_links(added)
        linkage = load_linkage(
            Path(path),
            dt=checks.positive("dt", dt),
            floor=floor,
            physics=physics,
            bodies=added,
            free_root=free_root,
        )
        return cls(
            linkage.bodies,
            dt=dt,
            floor=linkage.floor,
            physics=physics,
            gravity=linkage.gravity,
            _linkage=linkage,
        )

    @property
    def names(self) -> tuple[str, ...]:
        """The bodies' names, in order."""
        return tuple(body.name for body in self.bodies)

    @property
    def joint_names(self) -> tuple[str, ...]:
        """The names of a loaded model's joints, in order."""
        return tuple(joint.name for joint in self._linkage.joints) if self._linkage else ()

    @property
    def actuator_names(self) -> tuple[str, ...]:
        """The names of a loaded model's actuators, in the order of an action."""
        return self._linkage.actuator_names if self._linkage else ()

    @property
    def cameras(self) -> dict[str, Camera]:
        """A loaded model's cameras, by name. One that is on a link moves with it."""
        return dict(self._linkage.cameras) if self._linkage else {}

    @property
    def action_shape(self) -> tuple[int, ...]:
        """(actuated bodies, 3) for free bodies, and (actuators,) for a loaded model."""
        if self._linkage is not None:
            return (self._linkage.controls,)
        return (sum(body.actuated for body in self.bodies), 3)

    def scene(
        self,
        poses: PerBody | None = None,
        *,
        velocity: PerBody | None = None,
        angular_velocity: PerBody | None = None,
        mass: PerBody | None = None,
        inertia: PerBody | None = None,
        friction: PerBody | None = None,
        rolling_friction: PerBody | None = None,
        restitution: PerBody | None = None,
        scale: PerBody | None = None,
        color: PerBody | None = None,
        present: PerBody | None = None,
        joint_position: PerBody | None = None,
        joint_velocity: PerBody | None = None,
        center_of_mass: PerBody | None = None,
        principal_axes: PerBody | None = None,
        joint_damping: PerBody | None = None,
        joint_friction: PerBody | None = None,
        armature: PerBody | None = None,
        gain: PerBody | None = None,
        activation: ArrayLike | None = None,
    ) -> Scene:
        """Place the bodies, and override any of their values. `Scene` says what each one means.

        A value has a leading body axis, or is one scalar for all, or is a dict that names some of the bodies.
        Inertia follows mass and scale, and mass follows scale for a body that was not given one.

        The values of a loaded model's joints and actuators take the same forms. Its links are placed by
        `joint_position` and `joint_velocity`, and only its free and added bodies by poses and velocities.
        """
        given = {
            "pose": poses,
            "velocity": velocity,
            "angular_velocity": angular_velocity,
            "mass": mass,
            "inertia": inertia,
            "friction": friction,
            "rolling_friction": rolling_friction,
            "restitution": restitution,
            "scale": scale,
            "color": color,
            "present": present,
            "joint_position": joint_position,
            "joint_velocity": joint_velocity,
            "center_of_mass": center_of_mass,
            "principal_axes": principal_axes,
            "joint_damping": joint_damping,
            "joint_friction": joint_friction,
            "armature": armature,
            "gain": gain,
            "activation": activation,
        }
        given = {name: value for name, value in given.items() if value is not None}
        scene = build_scene(self.bodies, given, self._physics.initial_state(), self._linkage)
        if self.physics != "impulse" and (moving := moving_fixed_bodies(self.bodies, given)):
            raise ValueError(
                f"the fixed body {moving[0]!r} is given a velocity, which only physics='impulse' supports"
            )
        return scene

    def restore(self, scenes: Mapping[str, Mapping[str, Any]], t: ArrayLike | None = None) -> Scene:
        """The scene in row `t` of one episode's `"scene"` dict. Leave `t` out if it has no time axis."""
        if self._linkage is None:
            values = scene_fields(scenes, self.names, t)
            return Scene(**values, solver=self._physics.initial_state(), names=self.names)
        start = self.scene()
        if "warm_start" in scenes.get(self.names[0], {"warm_start": None}):
            return start.replace(**scene_fields(scenes, self.names, t))
        # Earlier releases recorded fewer values, and not the links without a shape, which come last.
        values = scene_fields(scenes, self.names[: len(scenes)], t)
        filled = {
            key: getattr(start, key).at[*map(slice, value.shape)].set(value) for key, value in values.items()
        }
        return self._linkage.place(start.replace(**filled))

    def to_mjcf(self, scene: Scene | None = None) -> str:
        """A loaded model as MJCF text, with its floor, its added bodies and the scene's physical values.

        C MuJoCo gives it this world's dynamics. The scene's state is its keyframe "scene".
        """
        if self._linkage is None:
            raise ValueError("to_mjcf writes a world from World.load, but this one has only free bodies")
        self._check_scene(scene := self.scene() if scene is None else scene)
        return self._linkage.to_mjcf(scene)

    def separate(self, scene: Scene) -> Scene:
        """Lift bodies straight up, in order, until none starts inside the floor or another body.

        It goes by axis-aligned bounding boxes, and leaves a body whose box is clear exactly where it was.
        Being a plain function of the sampled poses, it keeps their density true.
        """
        self._check_scene(scene)
        if self._linkage is not None:
            raise ValueError("the links of a loaded model are placed by its joints, and cannot be separated")
        return scene.replace(pose=lift_apart(self.bodies, scene, self.floor))

    def step(self, scene: Scene, action: ArrayLike | None = None, *, dt: ArrayLike | None = None) -> Scene:
        """The scene `dt` later.

        The action is a force in newtons on the centre of mass of each actuated body, in the world frame:
        (actuated, 3), or (3,) if there is one. For a loaded model it holds the actuators' controls.

        `dt` is the world's own by default. With "impulse" physics it can be anything from 0 up to that, and can be
        traced. A traced one outside that range gives NaN poses.
        """
        self._check_scene(scene)
        interval = None if dt is None else self._interval(dt)
        return scene.replace(**self._changes(scene, self._force(action), interval))

    def _repr_html_(self) -> str:
        rows = [
            (
                body.name,
                body.shape,
                "from its volume" if body.mass is None else f"{body.mass:g}",
                f"{body.friction:g}",
                f"{body.restitution:g}",
                "fixed" if body.fixed else "actuated" if body.actuated else "free",
            )
            for body in self.bodies
        ]
        caption = f"World with {self.physics} physics, steps of {self.dt:g} s, and {'a' if self.floor else 'no'} floor"
        return table(caption, ("body", "shape", "mass (kg)", "friction", "restitution", "moves"), rows)

    def _interval(self, dt: ArrayLike) -> jax.Array:
        if not isinstance(dt, jax.core.Tracer) and not np.ndim(dt) and not self._is_in_range(dt):
            raise ValueError(
                f"dt is {dt}, but must be from 0 to the world's dt of {self.dt}. Take several steps, or make a "
                "world with a longer dt."
            )
        return checked_array("dt", dt, ())

    def _is_in_range(self, dt: Any) -> Any:
        return (dt >= 0) & (dt <= self.dt * (1 + DT_ROUNDING))

    def _force(self, action: ArrayLike | None) -> jax.Array:
        shape = self.action_shape
        if action is None:
            action = jnp.zeros(shape)
        elif shape[0] == 0 and jnp.size(jnp.asarray(action)):
            fix = "the model has no actuators" if self._linkage else "give a body actuated=True"
            raise ValueError(f"step was given an action, but nothing in this world is actuated: {fix}")
        elif shape == (1, 3) and jnp.shape(jnp.asarray(action)) == (3,):
            action = jnp.asarray(action)[None]
        action = checked_array("action", action, shape)
        if self._linkage is not None:
            return action
        actuated = jnp.array([index for index, body in enumerate(self.bodies) if body.actuated], int)
        return jnp.zeros((len(self.bodies), 3)).at[actuated].set(action)

    def _check_scene(self, scene: Scene) -> None:
        if not isinstance(scene, Scene):
            raise TypeError(f"expected a Scene, which world.scene(poses) builds, not {type(scene).__name__}")
        if scene.names != self.names:
            raise ValueError(f"the scene has the bodies {scene.names} but this world has {self.names}")
        if scene.pose.shape != (len(self.bodies), 7):
            raise ValueError(
                f"the scene's poses have shape {scene.pose.shape}, not {(len(self.bodies), 7)}: "
                "use jax.vmap for a batch of scenes"
            )


def _refuse_links(bodies: Sequence[Body]) -> None:
    if links := [body.name for body in bodies if body._is_link]:
        raise ValueError(
            f"{links[0]!r} is a link of a loaded model, and would lose its joints and actuators here. Put bodies "
            "beside a model with World.load(path, bodies=[...])."
        )


def _checked_bodies(bodies: Iterable[Body]) -> tuple[Body, ...]:
    bodies = tuple(bodies) if isinstance(bodies, Iterable) else bodies
    if not isinstance(bodies, tuple) or not all(isinstance(body, Body) for body in bodies):
        raise TypeError("a world is made from a list of bodies, such as [Body.sphere('ball', radius=0.1)]")
    checks.count("the number of bodies", len(bodies), MAX_BODIES)
    name, uses = Counter(body.name for body in bodies).most_common(1)[0]
    if uses > 1:
        raise ValueError(f"{uses} bodies are named {name!r}, but each needs a name of its own")
    return bodies
