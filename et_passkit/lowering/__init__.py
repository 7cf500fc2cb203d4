"""The way from a model to a lowered program, which `pipeline` tells in order."""
