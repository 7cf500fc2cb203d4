"""The way from a float program to OpenVINO's delegates."""

from et_passkit_openvino import stack  # noqa: F401  Before any module here imports OpenVINO.
