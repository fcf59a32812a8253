"""Frames, the link layer, channel models, and the file and wire formats of samples."""
