"""What a Cortex-M firmware needs around a program, and how it is built for QEMU."""
