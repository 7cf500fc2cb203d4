"""From a target's name to its passes in order. Nothing here imports torch."""
