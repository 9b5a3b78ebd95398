"""The host's part in a step, and how much of it the GPU's work hides.

The host prepares a step, and then launches its kernels while the first of them already run. Decodes
take one launch of a CUDA graph. A step with a prompt is launched layer by layer.
"""

from research.costs import Shape
from simulator.cost.profile import Overheads

MOST_GRAPH_TOKENS = 512  # by default, vLLM captures no CUDA graph of a larger step


class HostCost:
    def __init__(self, overheads: Overheads, layers: int, *, plans_ahead: bool) -> None:
        self._overheads = overheads
        self._layers = layers
        self._plans_ahead = plans_ahead

    def time(self, shape: Shape, tokens: int) -> tuple[float, float]:
        """A step takes the longer of its kernels and the first of these, and then the second."""
        overheads = self._overheads
        rows = shape.decodes + len(shape.chunks)
        unhidden_s = overheads.step_s + overheads.row_s * rows
        preparing_s = overheads.host_s + overheads.host_row_s * rows
        launching_s = 0.0
        # Drafts are checked in chunks too, but with logits for every token, and as one graph.
        if shape.chunks and shape.logits < tokens:
            in_graphs = tokens <= MOST_GRAPH_TOKENS
            layer_s = overheads.graph_launch_s if in_graphs else overheads.launch_s
            launching_s = self._layers * layer_s
        if self._plans_ahead:
            return preparing_s + launching_s, unhidden_s
        return launching_s, preparing_s + unhidden_s
