"""Check a pass by running the program before and after it."""
