"""The passes, in folders by when they run, and the matchers that they share."""
