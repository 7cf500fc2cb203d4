"""ExecuTorch's flow for the HTP, with its emulator and the compiler's figures."""
