"""The host's calibrated passes, one a file."""
