"""Names the likely mistake behind a wrong image, by making each known mistake and seeing which one matches."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._protocol import Images, Setup, View
from .scenes import exact

TOLERANCE = 1e-3
"""In metres. It leaves room for round shapes that are drawn as triangles."""


def agreement(depth: np.ndarray, expected: np.ndarray) -> float:
    """The share of pixels that are right, of all or of those with a surface, whichever is lower."""
    close = abs(depth - expected) <= TOLERANCE
    return min(close.mean(), close[expected != 0].mean() if expected.any() else 1.0)


def depth_mistake(depth: np.ndarray, setup: Setup, view: View) -> str:
    """What is wrong with a depth image of a scene that has every kind of shape."""
    depth, truth = depth.astype(float), exact(setup, view)
    if not np.isfinite(depth).all():
        return "Depth is not finite. It must be 0 where nothing is hit."
    if not depth.any():
        return (
            "Nothing was drawn. Wrong handedness? The camera looks along +z, where OpenGL's looks along -z."
        )
    score, mistake = max(
        (agreement(depth, image), text) for text, image in _known_mistakes(depth, setup, view)
    )
    if score > 0.97:
        return mistake
    wrong = abs(depth - truth["depth"]) > TOLERANCE
    names = [*(f"the {type(shape).__name__.lower()}" for shape in setup.shapes), "the background"]
    shares = {
        names[label]: wrong[truth["segmentation"] == label].mean()
        for label in np.unique(truth["segmentation"])
    }
    listed = ", ".join(f"{share:.0%} of {name}" for name, share in shares.items() if share >= 0.01)
    return f"Depth is over 1 mm off on {listed}, in a way that matches no single known mistake."


def _known_mistakes(depth: np.ndarray, setup: Setup, view: View) -> Iterator[tuple[str, np.ndarray]]:
    def drawn(setup: Setup = setup, **changes: np.ndarray) -> np.ndarray:
        return exact(setup, view._replace(**changes))["depth"]

    truth = drawn()
    yield "The rows are flipped. Row 0 is the top of the image.", truth[::-1]
    yield "The columns are mirrored: wrong handedness. Column 0 is the left of the image.", truth[:, ::-1]
    yield "The image is turned half round. x must point right and y down.", truth[::-1, ::-1]
    yield "Wrong handedness: y points up, and must point down.", drawn(replace(setup, fy=-setup.fy))
    yield "Wrong handedness: x points left, and must point right.", drawn(replace(setup, fx=-setup.fx))
    yield "Depth is the distance along the ray. It must be z.", truth * np.linalg.norm(setup.rays(), axis=-1)
    yield "The focal lengths fx and fy are swapped.", drawn(replace(setup, fx=setup.fy, fy=setup.fx))
    centred = replace(setup, cx=(setup.width - 1) / 2, cy=(setup.height - 1) / 2)
    yield "The principal point cx, cy is ignored.", drawn(centred)
    yield "The floor is missing.", drawn(replace(setup, floor=False))
    yield "view.scale is ignored.", drawn(scale=np.ones_like(view.scale))
    yield "view.present is ignored.", drawn(present=np.ones_like(view.present))
    transposed = view.pose.copy()
    transposed[:, :3, :3] = view.pose[:, :3, :3].mT
    yield (
        "Rotations are inverted. view.pose takes a column vector from body to camera.",
        drawn(pose=transposed),
    )

    both = (truth > 0) & (depth != 0)
    if (truth == 0).any() and (empty := np.median(depth[truth == 0])) != 0:
        yield f"Depth is {empty:g} where nothing is hit, and must be 0.", np.where(truth > 0, truth, empty)
    if not both.any():
        return
    if abs((factor := float(f"{np.median(depth[both] / truth[both]):.4g}")) - 1) > 0.05:
        mistake = (
            "Wrong handedness: depth is negative." if factor < 0 else "Wrong units: depth must be in metres."
        )
        # Brought back to metres, so that the tolerance means the same as for the others.
        yield f"{mistake} It is {factor:g} times the truth.", depth + (truth - depth / factor)
    right, down = _shift(depth, truth, setup, view)
    if max(abs(right), abs(down)) > 0.02:
        kind = "half-pixel" if abs(max(abs(right), abs(down)) - 0.5) < 0.05 else "sub-pixel"
        yield (
            f"A {kind} shift: the image is {right:+.2f} pixels right and {down:+.2f} down. The centre of the "
            "pixel in row i, column j is at u = j, v = i.",
            drawn(replace(setup, cx=setup.cx + right, cy=setup.cy + down)),
        )


def _shift(depth: np.ndarray, truth: np.ndarray, setup: Setup, view: View) -> tuple[float, float]:
    """The shift of the image that best explains the error on smooth parts of the bodies."""
    smooth = (exact(setup, view)["segmentation"] >= 0) & (abs(depth - truth) < 0.02)
    slopes = np.stack(np.gradient(truth)[::-1], axis=-1)
    smooth &= (abs(slopes) < 0.015).all(axis=-1)
    for _ in range(3):  # pixels at creases fit badly, and are dropped
        shift = np.linalg.lstsq(-slopes[smooth], (depth - truth)[smooth])[0]
        residual = abs(depth - truth + slopes @ shift)
        smooth &= residual <= (np.quantile(residual[smooth], 0.8) if smooth.any() else 0)
    return round(shift[0], 2), round(shift[1], 2)


def label_mistake(images: Images, truth: Images) -> str | None:
    """What is wrong with a segmentation, if anything."""
    labels, expected = images["segmentation"], truth["segmentation"]
    wrong, allowed = labels != expected, np.unique(expected).tolist()
    if (labels == expected + 1).mean() > 0.99 or (labels == expected + (expected >= 0)).mean() > 0.99:
        return "Labels are one too high. The first body is 0, and everything else is -1."
    if (labels == expected.clip(0)).mean() > 0.99 and wrong.mean() > 0.01:
        return "The background is labelled 0, and must be -1."
    if strays := sorted(set(np.unique(labels).tolist()) - set(allowed)):
        on_edges = np.any([np.gradient(expected, axis=axis) != 0 for axis in (0, 1)], axis=0)
        if on_edges[np.isin(labels, strays)].mean() > 0.8:
            return f"Labels are blended: {strays} appear along edges. Turn off antialiasing and filtering."
        return f"The labels {strays} appear, but only {allowed} are in view. A label is an index of setup.shapes."
    if "depth" in images and (images["depth"][labels >= 0] <= 0).any():
        return "Some labelled pixels have no depth. Sample both at the pixel's centre."
    return f"{wrong.mean():.1%} of the labels are wrong." if wrong.mean() > 0.003 else None
