"""Calibration and validation data: checked calls, and the host's readers of files."""
