"""The passes, in folders by when they run: pre_quant, then edge, then tosa."""
