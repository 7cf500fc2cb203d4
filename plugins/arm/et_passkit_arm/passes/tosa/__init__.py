"""Passes for the seam "tosa": the integer graph that the backend is about to serialise."""
