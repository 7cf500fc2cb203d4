"""Passes for the edge graph, before it is partitioned."""
