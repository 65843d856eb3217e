"""Imports pyrender for use without a display, and gives each renderer an OpenGL context of its own."""

import os
import threading
import weakref

HELP = (
    "It needs OpenGL through EGL. On Debian or Ubuntu run: apt-get install libegl1 libegl-mesa0 libgl1 "
    "libgl1-mesa-dri libglu1-mesa. The renderers 'raster' and 'jax' need none of this."
)

# PyOpenGL reads its platform from the environment once, on import. MuJoCo reads the same variable, and would
# mistake a value left there for the user's choice.
_chosen = os.environ.get("PYOPENGL_PLATFORM")
os.environ["PYOPENGL_PLATFORM"] = "egl"
try:
    import pyrender
    from OpenGL import GL
    from OpenGL.arrays import ArrayDatatype, ctypesparameters
    from pyrender.platforms import egl
except Exception as error:
    raise ImportError(f"{error}. {HELP}") from error
finally:
    if _chosen is None:
        del os.environ["PYOPENGL_PLATFORM"]
    else:
        os.environ["PYOPENGL_PLATFORM"] = _chosen

# By way of pyrender, which first switches a PyOpenGL that was imported earlier over to EGL.
EGL = egl.egl

__all__ = ["GL", "Context", "pyrender"]

# The PyOpenGL that pyrender pins knows this type by a name that Python 3.12 changed, and so cannot make a texture.
ArrayDatatype.getRegistry().register(
    ctypesparameters.CtypesParameterHandler(), [ctypesparameters.ParamaterType]
)

_starting = threading.Lock()


class Context:
    """An OpenGL context, current within `with`. `EGL_DEVICE_ID` chooses the device.

    Closing it, or losing the last reference to it, frees everything that was made in it.
    """

    def __init__(self) -> None:
        platform = None
        try:
            with _starting:
                platform = egl.EGLPlatform(
                    1, 1, egl.get_device_by_index(int(os.environ.get("EGL_DEVICE_ID", "0")))
                )
                platform.init_context()
            # OpenGL assumes that rows are padded to 4 bytes, and would read past the end of a texture.
            GL.glPixelStorei(GL.GL_UNPACK_ALIGNMENT, 1)
            GL.glPixelStorei(GL.GL_PACK_ALIGNMENT, 1)
            self._display, self._context = platform._egl_display, platform._egl_context
        except Exception as error:
            raise ValueError(f"the renderer 'pyrender' cannot start: {error}. {HELP}") from error
        finally:
            # pyrender's own clean-up would terminate the display, and with it every context in the process.
            if platform is not None:
                platform._egl_display = None
        self.close = weakref.finalize(self, EGL.eglDestroyContext, self._display, self._context)
        self.close.atexit = False

    def __enter__(self) -> None:
        EGL.eglMakeCurrent(self._display, EGL.EGL_NO_SURFACE, EGL.EGL_NO_SURFACE, self._context)

    def __exit__(self, *_: object) -> None:
        EGL.eglMakeCurrent(self._display, EGL.EGL_NO_SURFACE, EGL.EGL_NO_SURFACE, EGL.EGL_NO_CONTEXT)
