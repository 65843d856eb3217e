#version 330 core

in vec3 point;
uniform int body;
uniform float far;
layout(location = 0) out float depth;
layout(location = 1) out int label;
layout(location = 2) out vec3 normal;

void main() {
    normal = normalize(cross(dFdy(point), dFdx(point)));
    depth = point.z;
    label = body;
    if (point.z > far) discard;
    // Linear, in a float32 buffer, so that distant surfaces are told apart as well as near ones.
    gl_FragDepth = 0.5 * point.z / far;
}
