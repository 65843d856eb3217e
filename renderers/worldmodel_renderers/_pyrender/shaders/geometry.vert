#version 330 core

layout(location = 0) in vec3 position;
uniform mat4 model;
uniform mat4 projection;
out vec3 point;

void main() {
    vec4 in_camera = model * vec4(position, 1.0);
    point = in_camera.xyz;
    gl_Position = projection * in_camera;
}
