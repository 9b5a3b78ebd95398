"""KV memory. `interface.py` is all that the rest of the core knows of it; `paged.py` is ours."""
