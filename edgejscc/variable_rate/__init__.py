"""Variable-length codes in NumPy: rate allocation, side information and symbol packing."""
