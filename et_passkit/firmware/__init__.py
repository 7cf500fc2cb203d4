"""A lowered model as C sources that build, run and test themselves."""
