"""Probabilistic simulation in JAX: sample, render, act and step, batched over PRNG keys."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import batching as batching
    from . import inference as inference
    from . import pose as pose
    from . import queries as queries
    from . import recordings as recordings
    from . import store as store
    from ._app.result import Result as Result
    from ._distributions import ColorNoise as ColorNoise
    from ._distributions import DepthNoise as DepthNoise
    from ._distributions import NormalPose as NormalPose
    from ._distributions import UniformPose as UniformPose
    from ._episode import record as record
    from ._episode import rollout as rollout
    from ._episode import simulate as simulate
    from ._episode import simulate_ragged as simulate_ragged
    from ._geometry.bodies import Body as Body
    from ._geometry.camera import Camera as Camera
    from ._geometry.scene import Scene as Scene
    from ._render import Frame as Frame
    from ._render import Light as Light
    from ._render import Renderer as Renderer
    from ._render import renderer as renderer
    from ._world import World as World
    from .batching import host_function as host_function
    from .batching import stack as stack
    from .batching import unstack as unstack
    from .inference import NUTS as NUTS
    from .inference import SMC as SMC
    from .inference import SVI as SVI
    from .inference import Amortized as Amortized
    from .inference import Calibration as Calibration
    from .inference import Filter as Filter
    from .inference import Futures as Futures
    from .inference import Posterior as Posterior
    from .inference import PosteriorNetwork as PosteriorNetwork
    from .inference import calibrate as calibrate
    from .inference import forecast as forecast
    from .inference import infer as infer

# Names load on first use, so that the command line can answer without importing JAX.
_MODULES = ("batching", "inference", "pose", "queries", "recordings", "store")
_HOMES = {
    "Amortized": "inference",
    "Body": "_geometry.bodies",
    "Calibration": "inference",
    "Camera": "_geometry.camera",
    "ColorNoise": "_distributions",
    "DepthNoise": "_distributions",
    "Filter": "inference",
    "Frame": "_render",
    "Futures": "inference",
    "Light": "_render",
    "NUTS": "inference",
    "NormalPose": "_distributions",
    "Posterior": "inference",
    "PosteriorNetwork": "inference",
    "Renderer": "_render",
    "Result": "_app.result",
    "SMC": "inference",
    "SVI": "inference",
    "Scene": "_geometry.scene",
    "UniformPose": "_distributions",
    "World": "_world",
    "calibrate": "inference",
    "forecast": "inference",
    "host_function": "batching",
    "infer": "inference",
    "record": "_episode",
    "renderer": "_render",
    "rollout": "_episode",
    "simulate": "_episode",
    "simulate_ragged": "_episode",
    "stack": "batching",
    "unstack": "batching",
}
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f".{name}", __name__)
    if name in _HOMES:
        globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
