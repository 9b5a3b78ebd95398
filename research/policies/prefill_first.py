from research import Policy, Request


class PrefillFirst(Policy):
    """Waiting prompts run in steps of their own, as soon as they fit, while decodes stall.

    The original vLLM scheduler, V0 (Kwon et al., SOSP 2023), without its 1% watermark.
    """

    def sit_out(self, now: float) -> list[Request]:
        running = self.replica.running
        decodes = [request for request in running if request.decoding]
        if len(decodes) < len(running) or self._can_start_a_prompt():
            return decodes
        return []

    def _can_start_a_prompt(self) -> bool:
        heads = self.replica.heads
        return len(heads) > 0 and self.replica.has_room_for(heads[0])
