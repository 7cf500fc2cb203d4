"""Apply a schedule's passes to a program, verify each, and keep the evidence of a failure."""
