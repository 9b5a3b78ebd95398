"""Makes profiles from measurements. Needs scipy."""
