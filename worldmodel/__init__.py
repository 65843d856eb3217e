"""Probabilistic simulation in JAX: sample, render, act and step, batched over PRNG keys."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import batching as batching
    from . import pose as pose
    from . import queries as queries
    from . import recordings as recordings
    from . import store as store
    from ._bodies import Body as Body
    from ._camera import Camera as Camera
    from ._distributions import ColorNoise as ColorNoise
    from ._distributions import DepthNoise as DepthNoise
    from ._distributions import NormalPose as NormalPose
    from ._distributions import UniformPose as UniformPose
    from ._episode import record as record
    from ._episode import rollout as rollout
    from ._episode import simulate as simulate
    from ._episode import simulate_ragged as simulate_ragged
    from ._inference import NUTS as NUTS
    from ._inference import SMC as SMC
    from ._inference import SVI as SVI
    from ._inference import Amortized as Amortized
    from ._inference import Calibration as Calibration
    from ._inference import Filter as Filter
    from ._inference import Futures as Futures
    from ._inference import Posterior as Posterior
    from ._inference import PosteriorNetwork as PosteriorNetwork
    from ._inference import calibrate as calibrate
    from ._inference import forecast as forecast
    from ._inference import infer as infer
    from ._render import Frame as Frame
    from ._render import Light as Light
    from ._render import Renderer as Renderer
    from ._render import renderer as renderer
    from ._result import Result as Result
    from ._scene import Scene as Scene
    from ._world import World as World
    from .batching import host_function as host_function
    from .batching import stack as stack
    from .batching import unstack as unstack

# Names load on first use, so that the command line can answer without importing JAX.
_MODULES = ("batching", "pose", "queries", "recordings", "store")
_HOMES = {
    "Amortized": "_inference",
    "Body": "_bodies",
    "Calibration": "_inference",
    "Camera": "_camera",
    "ColorNoise": "_distributions",
    "DepthNoise": "_distributions",
    "Filter": "_inference",
    "Frame": "_render",
    "Futures": "_inference",
    "Light": "_render",
    "NUTS": "_inference",
    "NormalPose": "_distributions",
    "Posterior": "_inference",
    "PosteriorNetwork": "_inference",
    "Renderer": "_render",
    "Result": "_result",
    "SMC": "_inference",
    "SVI": "_inference",
    "Scene": "_scene",
    "UniformPose": "_distributions",
    "World": "_world",
    "calibrate": "_inference",
    "forecast": "_inference",
    "host_function": "batching",
    "infer": "_inference",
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
