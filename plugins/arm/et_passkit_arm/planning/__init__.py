"""What the hooks know of each chip and board. Nothing here imports torch."""
