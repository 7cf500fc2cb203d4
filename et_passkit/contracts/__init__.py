"""What plugins and the host agree on: hooks, specs and errors. Nothing here imports torch."""
