"""The conformance suite: a renderer's images of analytic scenes, against the exact ones."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from .._host import Batched, check_images, check_options, is_traced
from .._protocol import CHANNELS, Images, Setup, Traits, View
from .._registry import Backend, find, name_of
from . import scenes
from .mistakes import agreement, depth_mistake, label_mistake
from .scenes import exact

Draw = Callable[[Sequence[View]], list[Images]]
Findings = Iterator[tuple[str, str | None]]


def check(backend: str | Backend, **options: Any) -> dict[str, str | None]:
    """Test a renderer on the channels that it offers. Gives each test's name, and what is wrong or `None`.

    It stops at a mistake in the basic geometry, which would fail every later test as well.
    """
    backend = find(backend)
    check_options(backend, options)
    channels = tuple(channel for channel in CHANNELS if channel in Traits.of(backend).channels)
    if "depth" not in channels:
        raise ValueError(f"the renderer {name_of(backend)} has no depth, which the checks rest on")

    found = {}
    for floor, tests in ((False, _bodies), (True, _floor_and_batches)):
        setup = scenes.setup_for(channels, floor)
        with _opened(backend, setup, options) as draw:
            for name, mistake in tests(draw, setup, Traits.of(backend)):
                found[name] = mistake
                if mistake and len(found) == 1:
                    return found
    return found


def try_out(backend: Backend) -> None:
    """Make a renderer and close it again, which raises whatever stands in the way of using it."""
    with _opened(backend, scenes.setup_for(Traits.of(backend).channels[:1], floor=True), {}):
        pass


def _bodies(draw: Draw, setup: Setup, traits: Traits) -> Findings:
    def both(view: View) -> tuple[Images, Images]:
        return draw([view])[0], exact(setup, view)

    def depth_test(view: View, mistake: str | None = None) -> str | None:
        images, truth = both(view)
        if agreement(images["depth"], truth["depth"]) >= 0.99:
            return None
        return mistake or depth_mistake(images["depth"], setup, view)

    yield "depth of every shape", depth_test(scenes.EVERY_SHAPE)
    yield "absent and overlapping bodies", depth_test(scenes.OVERLAPPING)
    if "segmentation" in setup.channels:
        yield "labels", label_mistake(*both(scenes.OVERLAPPING)) or label_mistake(*both(scenes.EVERY_SHAPE))
    clipping = "Only the parts of a body that are nearer than setup.near must vanish, and they hide nothing."
    yield "near plane", depth_test(scenes.ACROSS_NEAR_PLANE, clipping)
    inside = "From inside a body its inner walls must show. Are back faces culled?"
    yield (
        "camera inside a body",
        depth_test(scenes.INSIDE_BOX, inside) or depth_test(scenes.INSIDE_MESH, inside),
    )
    far = "At 80 m depth must be right to 1 mm, which takes float32, and nothing beyond setup.far may show."
    yield "distant surfaces", depth_test(scenes.DISTANT, far)
    if "normals" in setup.channels:
        yield (
            "normals",
            _normal_mistake(*both(scenes.EVERY_SHAPE)) or _normal_mistake(*both(scenes.INSIDE_MESH)),
        )
    if "rgb" in setup.channels:
        yield "colours", _color_mistake(*both(scenes.EVERY_SHAPE))


def _floor_and_batches(draw: Draw, setup: Setup, traits: Traits) -> Findings:
    views = [scenes.EVERY_SHAPE, scenes.OVERLAPPING, scenes.EVERY_SHAPE]
    alone, truth = [draw([view])[0] for view in views], exact(setup, views[0])
    # Towards the horizon one pixel spans metres of floor, so that rounding alone moves its depth by millimetres.
    nearby = truth["depth"] < 10
    if agreement(alone[0]["depth"][nearby], truth["depth"][nearby]) < 0.99:
        yield "floor", depth_mistake(alone[0]["depth"], setup, views[0])
    else:
        yield "floor", label_mistake(alone[0], truth) if "segmentation" in setup.channels else None

    pairs = [*zip(draw(views), alone, strict=True), (alone[0], alone[2])]
    same = all(np.isclose(a[name], b[name], 1e-5, 1e-5).mean() > 0.999 for a, b in pairs for name in a)
    yield "batches", None if same else "A frame depends on those drawn before it or beside it."

    if traits.windows:
        (moved,) = draw([views[0]._replace(corner=np.array([20, 9], np.int32))])
        expected = exact(replace(setup, cy=setup.cy - 20, cx=setup.cx - 9), views[0])["depth"]
        right = agreement(moved["depth"][expected < 10], expected[expected < 10]) >= 0.99
        yield "windows", None if right else "Pixel (i, j) must be the image's pixel view.corner + (i, j)."


def _normal_mistake(images: Images, truth: Images) -> str | None:
    def matches(signs: tuple[int, int, int]) -> bool:
        return (np.linalg.norm(images["normals"] - truth["normals"] * signs, axis=-1) < 0.1).mean() > 0.99

    if matches((1, 1, 1)):
        return None
    if matches((1, -1, -1)):
        return "Wrong handedness: normals are in OpenGL's camera frame. y must point down and z forward."
    return (
        "Normals must be unit vectors in the camera's frame that face the camera, and 0 where nothing is hit."
    )


def _color_mistake(images: Images, truth: Images) -> str | None:
    shown = np.array(
        [images["rgb"][truth["segmentation"] == body].mean(axis=0) for body in range(len(scenes.COLORS))]
    )
    strongest, expected = shown.argmax(axis=1), scenes.COLORS.argmax(axis=1)
    if (strongest == expected).all() and (np.ptp(shown, axis=1) > 30).all():
        return None
    if (strongest == 2 - expected).all():
        return "Red and blue are swapped."
    return "Each body must show its view.color, from 0 to 255."


class _Lenient(Batched):
    refuses_infinity = False


@contextmanager
def _opened(backend: Backend, setup: Setup, options: Mapping[str, Any]) -> Iterator[Draw]:
    """A function from views to their images, drawn as one batch."""
    traced = is_traced(backend)
    with closing(_Traced(backend, setup, options) if traced else _Lenient(backend, setup, options)) as made:

        def draw(views: Sequence[View]) -> list[Images]:
            out = setup.empty(len(views))
            for image in out.values():
                image.fill(77)  # so that a pixel which is never written shows
            made.render_batch(View(*map(np.stack, zip(*views, strict=True))), out)
            return [{name: image[frame] for name, image in out.items()} for frame in range(len(views))]

        yield draw


class _Traced:
    """A traced renderer, called like one on the host."""

    def __init__(self, backend: Backend, setup: Setup, options: Mapping[str, Any]) -> None:
        import jax

        made = backend(setup, **options)
        self._draw = jax.jit(jax.vmap(lambda view: check_images(made.trace(view), setup, name_of(backend))))
        self.close = getattr(made, "close", lambda: None)

    def render_batch(self, views: View, out: Images) -> None:
        for name, images in self._draw(views).items():
            out[name][:] = images
