"""Object detection: the decoder returns horizontal or oriented boxes."""
