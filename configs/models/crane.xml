<mujoco model="crane">
  <option timestep="0.005" integrator="implicitfast"/>
  <default>
    <geom contype="0" conaffinity="0"/>
  </default>
  <worldbody>
    <body name="trolley" pos="0 0 1">
      <joint name="rail" type="slide" axis="1 0 0" damping="1.5" frictionloss="0.2"/>
      <geom type="box" size="0.08 0.05 0.03" mass="1"/>
      <body name="load">
        <joint name="swing" axis="0 1 0" damping="0.005"/>
        <geom type="capsule" size="0.015" fromto="0 0 0 0 0 -0.4" mass="0.4"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="drive" joint="rail" gear="4"/>
  </actuator>
</mujoco>
