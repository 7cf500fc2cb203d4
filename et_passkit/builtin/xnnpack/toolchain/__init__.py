"""How the ``xnnpack`` target quantizes, lowers, serialises and times a model."""
