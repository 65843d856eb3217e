# A ball is hidden behind one of six screens. Choose the next views by expected information until it is found.
experiment: worldmodel_experiments.search:run

bodies:                      # a sphere to find, and then any number of boxes
  ball: {shape: sphere, radius: 0.07, color: [0.9, 0.2, 0.15]}
  screen1: &screen {shape: box, size: [0.6, 0.08, 0.4], fixed: true}
  screen2: *screen
  screen3: *screen
  screen4: *screen
  screen5: *screen
  screen6: *screen

# The first view, which takes in the whole room. The others have the same lens.
camera: {eye: [0, -5.6, 1.1], target: [0, 0, 0.05], width: 64, height: 32, fov: 16}
renderer: raster
channels: [depth, segmentation]

parameters:
  scenes: 100
  extent: 1.2                # the room reaches this far from its middle, in metres
  cells: 48                  # along each side of the grid that holds the posterior
  stations: 12               # places to look from, in a ring around the room
  pans: [-20, 0, 20]         # at each, degrees to the side of the room's middle
  depth_noise: 0.01          # metres
  outliers: 0.01
