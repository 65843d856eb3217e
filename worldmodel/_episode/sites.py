"""Collect the NumPyro sites of an episode or of one step, refusing the ways they silently go wrong."""

from typing import Any

from jax.extend.core import get_opaque_trace_state
from numpyro.primitives import Messenger

ROLLOUT_FORM = """

    def step(scene, t):
        {name} = numpyro.sample("{name}", ...)
        return world.step(scene)

    return wm.rollout(step, scene, steps=20)
"""


class Sites(Messenger):
    """A handler that keeps each site's message in `sites`, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, dict[str, Any]] = {}
        self._trace = get_opaque_trace_state()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "deterministic" and msg["value"] is None:
            raise ValueError(
                f"the site {msg['name']!r} was given None. If it is an image, ask the renderer for it in `channels`."
            )

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] not in ("sample", "deterministic", "param"):
            return
        name = msg["name"]
        if msg["type"] != "param":  # a parameter is one value, however often it is asked for
            form = ROLLOUT_FORM.format(name=name if name.isidentifier() else "value")
            if name in self.sites:
                raise ValueError(
                    f"the site {name!r} is used twice. In a Python loop, give each pass a name of its own, "
                    f"such as f'{name}_{{t}}'. Better, let rollout run the loop and stack the values:{form}"
                )
            if get_opaque_trace_state() != self._trace:
                raise ValueError(
                    f"the site {name!r} is inside a jax.lax.scan, cond, jit or vmap of its own, where NumPyro "
                    f"cannot record it and would repeat one draw. For a loop, use rollout:{form}"
                )
        self.sites[name] = msg.copy()
