"""What runs a program and keeps its results: the host boundary, the program cache, files and checks."""
