"""Digital links on the same symbol budget: an image codec, then a channel code and a modulation."""
