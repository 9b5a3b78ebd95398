from research import Policy, Request


class PrefillFirst(Policy):
    """Waiting prompts run in steps of their own, as soon as they fit, while decodes stall.

    The original vLLM scheduler, V0 (Kwon et al., SOSP 2023), without its 1% watermark.
    """

    def sit_out(self, now: float) -> list[Request]:
        running, heads = self.replica.running, self.replica.heads
        decodes = [request for request in running if request.decoding]
        prompt_to_run = len(decodes) < len(running) or (
            heads and self.replica.has_room_for(heads[0])
        )
        return decodes if prompt_to_run else []
