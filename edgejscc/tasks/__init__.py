"""One package for each task: reconstruction, classification and detection."""
