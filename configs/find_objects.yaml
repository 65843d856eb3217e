# Find the 6D poses of known meshes in cluttered RGB-D frames.
experiment: worldmodel_experiments.find_objects:run

data:
  bop: null       # a BOP folder with test_targets_bop19.json; without one, scenes are simulated

parameters:
  scenes: 3       # to simulate
  images: null    # search only the first so many
