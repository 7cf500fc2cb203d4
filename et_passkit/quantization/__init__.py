"""PT2E quantization, and the data that it is calibrated on."""
