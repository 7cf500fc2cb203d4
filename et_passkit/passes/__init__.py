"""The ``core.*`` passes, one a file. Plugins opt into them by name, never by import."""
