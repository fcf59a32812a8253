"""INT8 and FP16 conversion: calibration, mixed-precision search and graph rewriting."""
