"""Models by name, from Hugging Face and timm, and text from the programs that they become."""
