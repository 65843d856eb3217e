"""What `find_objects` and `track` share: the frames of a BOP data set, and the files of results."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.transform import Rotation

import worldmodel as wm
from worldmodel.recordings import BopDataset, BopImage

PIXELS = 80_000  # about what a frame is reduced to, as neighbouring pixels share their errors
VISIBLE_WITHIN = 0.015  # metres behind the measured depth, as BOP has it


class Estimate(NamedTuple):
    """`score` is the probability that `pose`, which is in the camera's frame, is correct."""

    object_id: int
    pose: np.ndarray
    score: float


def alone(world: wm.World, index: Any, pose: Any) -> wm.Scene:
    """A scene with only one of the bodies, so that one compiled program serves them all."""
    count = len(world.bodies)
    return world.scene(jnp.broadcast_to(pose, (count, 7)), present=jnp.arange(count) == index)


class Objects:
    """A data set's meshes, as one world."""

    def __init__(self, dataset: BopDataset) -> None:
        self.bodies = {number: dataset.body(number) for number in dataset.meshes}
        self.index = {number: index for index, number in enumerate(self.bodies)}
        self._world, self._symmetric = wm.World(list(self.bodies.values()), floor=False), dataset.symmetric
        self.renderer = lru_cache(8)(self._renderer)

    def estimate(self, number: int, draws: np.ndarray) -> Estimate:
        return Estimate(
            number, *wm.perception.best_pose(self.bodies[number], draws, symmetric=number in self._symmetric)
        )

    def depth(self, camera: wm.Camera, estimates: Iterable[Estimate]) -> np.ndarray:
        """(estimates, height, width): each object by itself."""
        images = [_draw(self.renderer(camera))(self.index[number], pose) for number, pose, _ in estimates]
        return np.reshape(images, (-1, camera.height, camera.width))

    def without(self, frame: np.ndarray, camera: wm.Camera, estimates: Iterable[Estimate]) -> np.ndarray:
        """The frame with holes where these are, in which to look for another instance."""
        if (covered := self.depth(camera, estimates).any(axis=0)).any():
            depth_of(frame := frame.copy())[ndimage.binary_dilation(covered, iterations=2)] = 0
        return frame

    def outlined(self, frame: np.ndarray, camera: wm.Camera, estimates: list[Estimate]) -> np.ndarray:
        """A picture, with a green outline for a score above one half and an orange one for the rest."""
        picture = (
            frame[..., :3] if frame.ndim == 3 else np.dstack([np.where(frame > 0, 1 / (1 + frame), 0)] * 3)
        )
        picture = (255 * np.nan_to_num(picture)).astype(np.uint8)
        for estimate, covered in zip(estimates, self.depth(camera, estimates) > 0, strict=True):
            picture[ndimage.binary_dilation(covered) & ~covered] = (
                (0, 255, 0) if estimate.score > 0.5 else (255, 160, 0)
            )
        return picture

    def results(
        self, found: list[tuple[BopImage, list[Estimate], float]]
    ) -> tuple[dict[str, float], dict[str, str]]:
        """Metrics and files, from each image's estimates and seconds. Only this reads the annotations."""
        results, outcomes = ["scene_id,im_id,obj_id,score,R,t,time"], []
        for image, estimates, seconds in found:
            for number, pose, score in estimates:
                turn = Rotation.from_quat(pose[3:], scalar_first=True).as_matrix()
                numbers = (" ".join(f"{x:.8g}" for x in each.flat) for each in (turn, 1000 * pose[:3]))
                results.append(
                    f"{image.scene_id},{image.image_id},{number},{score:.4f},{','.join(numbers)},{seconds:.4f}"
                )
            for number, truths in (image.annotations() or {}).items():
                if number in image.targets:
                    outcomes += self._outcomes(image, number, truths, estimates)
        scores = np.array([each.score for _, estimates, _ in found for each in estimates])
        metrics = {"images": len(found), "targets": len(scores), "confident": int((scores > 0.5).sum())}
        files = {"results.csv": "\n".join([*results, ""])}
        if not outcomes:
            return {**metrics}, files
        rows = ("{},{},{},{:.2f},{:.3f},{:.1f},{:d}".format(*row) for row in outcomes)
        files["errors.csv"] = "\n".join(["scene_id,im_id,obj_id,visible,score,error_mm,correct", *rows, ""])
        visible, scores, error, correct = map(np.array, list(zip(*outcomes, strict=True))[3:])
        means = {
            "recall_half_visible": correct[visible >= 0.5],
            "recall": correct,
            "mean_error_of_correct_mm": error[correct],
            "mean_confidence_of_correct": scores[correct],
            "mean_confidence_of_wrong": scores[~correct],
            "brier_score": (scores - correct) ** 2,
        }
        metrics |= {"annotated": len(outcomes), "half_visible": int((visible >= 0.5).sum())}
        return metrics | {name: values.mean() for name, values in means.items() if len(values)}, files

    def _outcomes(
        self, image: BopImage, number: int, truths: np.ndarray, estimates: list[Estimate]
    ) -> list[tuple]:
        """Each annotated instance gets at most one estimate."""
        own, body = [each for each in estimates if each.object_id == number], self.bodies[number]
        poses, camera = np.array([each.pose for each in own]), reduced(image.camera)
        errors = wm.perception.pose_error(
            body, poses[None], truths[:, None], symmetric=number in self._symmetric
        )
        paired, measured = (
            dict(zip(*linear_sum_assignment(errors), strict=True)),
            camera.resample(image.depth(), image.camera),
        )
        rows = []
        for i, drawn in enumerate(self.depth(camera, [Estimate(number, truth, 1) for truth in truths])):
            shows = (drawn > 0) & ((measured == 0) | (drawn < measured + VISIBLE_WITHIN))
            score, error = (own[paired[i]].score, errors[i, paired[i]]) if i in paired else (0.0, np.inf)
            found = (
                shows.sum() / max(np.count_nonzero(drawn), 1),
                score,
                1000 * error,
                bool(error < 0.1 * wm.perception.diameter(body)),
            )
            rows.append((image.scene_id, image.image_id, number, *found))
        return rows

    def _renderer(self, camera: wm.Camera, hues: bool = False) -> wm.Renderer:
        hues = hues and any(getattr(body.shape, "colors", None) is not None for body in self.bodies.values())
        return wm.renderer(
            self._world, camera, channels=("depth", "segmentation", "rgb")[: 2 + hues], max_triangles=1200
        )


def reduced(camera: wm.Camera, pixels: int = PIXELS) -> wm.Camera:
    return camera.subsampled(max(1, round((camera.width * camera.height / pixels) ** 0.5)))


def read_frame(image: BopImage, camera: wm.Camera) -> np.ndarray:
    """Depth, after any colour, as `camera` would have seen it."""
    depth, rgb = camera.resample(image.depth(), image.camera), image.rgb()
    return depth if rgb is None else np.dstack([camera.resample(rgb, image.camera) / 255, depth])


def depth_of(frame: np.ndarray) -> np.ndarray:
    return frame if frame.ndim == 2 else frame[..., 3]


@lru_cache(8)
def _draw(render: wm.Renderer) -> Any:
    return jax.jit(lambda index, pose: render(alone(render.world, index, pose)).depth)
