"""MuJoCo's models, with their joints and actuators, on mjx."""

import contextlib
import io

# On import, mjx prints notes about an optional back end that we do not use.
with contextlib.redirect_stdout(io.StringIO()):
    import brax.mjx.pipeline  # noqa: F401
