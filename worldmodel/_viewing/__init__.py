"""Videos of frames, and scenes in a 3D viewer."""

from .video import save_video
from .viewer import view

__all__ = ["save_video", "view"]
