"""Passes that run before the quantizer, and again on the edge graph."""
