<mujoco model="hinged blocks">
  <option cone="elliptic"/>
  <worldbody>
    <body name="long" pos="0 0 0.02">
      <freejoint name="root"/>
      <geom type="box" size="0.06 0.02 0.02" mass="0.2" rgba="0.9 0.62 0 1"/>
      <body name="short" pos="0.04 0.045 0">
        <joint name="pin" axis="0 1 0" damping="0.0003"/>
        <geom type="box" size="0.04 0.02 0.02" pos="0.025 0 0" mass="0.14" rgba="0.34 0.71 0.91 1"/>
      </body>
    </body>
  </worldbody>
</mujoco>
