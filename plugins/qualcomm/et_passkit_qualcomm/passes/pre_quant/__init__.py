"""Passes for the float ATen graph, before the quantizer."""
