from typing import Literal

from research import Policy, Request


class Orca(Policy):
    """Iteration-level FCFS that reserves each request's KV up front, and so never preempts.

    Orca (Yu et al., OSDI 2022), with the three reservations that PagedAttention (Kwon et al., SOSP
    2023) compares it under. Reservations are whole blocks, without the fragmentation of a
    contiguous allocator.
    """

    reservation: Literal["oracle", "power_of_two", "maximum"] = "oracle"
    ignores = ("preemption",)

    def reserve(self, request: Request) -> int:
        if self.reservation == "maximum":
            return self.replica.max_context_tokens - 1
        output = self.replica.oracle_output_tokens(request)
        if self.reservation == "power_of_two":
            output = 1 << (output - 1).bit_length()
        return request.prompt_tokens + output - 1
