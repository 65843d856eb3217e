"""Imports pyrender for use without a display, and gives each renderer an OpenGL context of its own."""

import os
import threading
from typing import Any

HELP = (
    "It needs OpenGL through EGL. On Debian or Ubuntu run: apt-get install libegl1 libegl-mesa0 libgl1 "
    "libgl1-mesa-dri libglu1-mesa. The renderers 'raster' and 'jax' need none of this."
)

# PyOpenGL reads its platform from the environment once, on import. MuJoCo reads the same variable, and would
# take a lasting value for the user's choice.
_chosen = os.environ.get("PYOPENGL_PLATFORM")
os.environ["PYOPENGL_PLATFORM"] = "egl"
try:
    import pyrender
    from OpenGL import EGL, GL
    from OpenGL.arrays import ArrayDatatype, ctypesparameters
    from pyrender.platforms import egl
except Exception as error:
    raise ImportError(f"{error}. {HELP}") from error
finally:
    if _chosen is None:
        del os.environ["PYOPENGL_PLATFORM"]
    else:
        os.environ["PYOPENGL_PLATFORM"] = _chosen

__all__ = ["GL", "Context", "pyrender"]

# The PyOpenGL that pyrender pins knows this type by a name that Python 3.12 changed, and so cannot make a texture.
ArrayDatatype.getRegistry().register(
    ctypesparameters.CtypesParameterHandler(), [ctypesparameters.ParamaterType]
)

_starting = threading.Lock()


class Context:
    """An OpenGL context that is current on the thread which made it. `EGL_DEVICE_ID` chooses the device."""

    def __init__(self) -> None:
        try:
            with _starting:
                device = egl.get_device_by_index(int(os.environ.get("EGL_DEVICE_ID", "0")))
                self._platform: Any = egl.EGLPlatform(1, 1, device)
                self._platform.init_context()
        except Exception as error:
            raise ValueError(f"the renderer 'pyrender' cannot start: {error}. {HELP}") from error

    def enter(self) -> None:
        self._platform.make_current()

    def close(self) -> None:
        # pyrender's own clean-up terminates the display, and with it every other context in the process.
        display = self._platform._egl_display
        EGL.eglMakeCurrent(display, EGL.EGL_NO_SURFACE, EGL.EGL_NO_SURFACE, EGL.EGL_NO_CONTEXT)
        EGL.eglDestroyContext(display, self._platform._egl_context)
        EGL.eglReleaseThread()
        self._platform._egl_display = None
