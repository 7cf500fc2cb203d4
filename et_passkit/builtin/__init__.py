"""The host's own plugins. They register through the same hooks as everyone else's."""
