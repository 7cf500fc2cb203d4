"""What passes did, as plain data, tables and versioned JSON. Nothing here imports torch."""
