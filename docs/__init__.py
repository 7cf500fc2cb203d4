"""The manual. `generate` writes its reference."""
