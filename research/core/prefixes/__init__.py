"""Which prompts start alike, as a radix tree. `memory/` keeps its prefix cache in it.

Work here follows the number of places where prompts part ways, and not their length in blocks.
"""
