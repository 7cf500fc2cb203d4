"""Run a lowered program, measure its accuracy, and find where the rest went."""
