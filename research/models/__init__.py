"""A model's dimensions, read from its `config.json`."""
