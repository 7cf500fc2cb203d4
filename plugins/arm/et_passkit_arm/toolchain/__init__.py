"""ExecuTorch's Arm flows, with their simulators and Vela's estimate."""
