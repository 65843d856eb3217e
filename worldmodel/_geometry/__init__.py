"""Bodies, scenes and cameras."""
