"""Image reconstruction: the decoder returns the transmitted image."""
