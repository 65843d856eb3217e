"""The geometry and mechanics of the impulse physics, written once for `native` and `traced`.

Each function handles one body, one pair of shapes or one contact, and is built from the operations in
`operations`. JAX traces it and maps it over arrays. numba compiles the same source and calls it in loops.
"""
