"""Searches against the SLOs: for the highest rate (`capacity`) and the cheapest fleet (`plan`)."""
