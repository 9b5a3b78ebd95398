"""Prediction beside measurement: what `calibrate` fits to and `validate` scores against."""
