"""Which renderer the name `auto` stands for."""

from collections.abc import Collection

import jax

AUTO = "auto"
FASTEST_ON_HOST, DIFFERENTIABLE = "raster", "jax"


def choose(options: Collection[str] = (), *, on_host: bool = False) -> str:
    """The renderer that takes `options`, or else the faster one for the device. Both draw the same images.

    On an accelerator, a host renderer would stop the device at every step, and send every image over the bus.
    """
    if "softness" in options:
        return DIFFERENTIABLE
    on_host = on_host or any(option in options for option in ("threads", "antialias", "shadows"))
    return FASTEST_ON_HOST if on_host or platform() == "cpu" else DIFFERENTIABLE


def platform() -> str:
    """The platform of JAX's default device."""
    chosen = jax.default_device.value
    return str(chosen.platform if isinstance(chosen, jax.Device) else jax.devices(chosen)[0].platform)
