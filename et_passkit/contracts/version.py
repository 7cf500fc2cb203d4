"""The host's version, which plugins state their requirement against."""

VERSION = "0.3.0"
