"""The one loop that every search runs. Nothing here imports torch."""
