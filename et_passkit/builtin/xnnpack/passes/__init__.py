"""The passes of the ``xnnpack`` target, one to a file, and what they share."""
