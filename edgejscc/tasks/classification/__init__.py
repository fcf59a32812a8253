"""Scene classification: the decoder returns class probabilities."""
