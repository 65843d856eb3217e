"""Models with joints and actuators, from MJCF and URDF files.

`model_files` and `urdf` read a file, `links` makes its bodies and cameras, and `parameters` writes a scene's values
into it. `linkage` packs a scene into one vector, which `c_steps` advances on a CPU, and `mjx_linkage` anywhere else.
"""
