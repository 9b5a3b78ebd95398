"""Writes prompts as text that a server will count as so many tokens, for those that take no ids."""

from collections.abc import Sequence
from itertools import takewhile

from engines.clients.prompts import freshened
from engines.models.text import Messages, Tokenizer
from research.errors import InputError
from research.workloads.job import Job

FEWEST_WORDS = 16  # with fewer, unrelated prompts would often begin alike
SEARCHED_TOKENS = 10_000  # the first of a vocabulary, which are its most common


class Texts:
    """Makes the text of a completion's prompt, or of a chat's one message.

    The server puts tokens of its own around the text: a start token, or a chat template. They take
    the places of the prompt's first and last, so that lengths and shared prefixes stay as planned.

    Attributes:
        words: Each is one token, whether it comes first or after a space.
    """

    def __init__(self, tokenizer: Tokenizer, vocab: int, *, chat: bool) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self._word_ids = self._find_words(min(vocab, SEARCHED_TOKENS))
        self.words = list(self._word_ids)
        if len(self.words) < FEWEST_WORDS:
            raise InputError(
                f"the tokenizer of {tokenizer.path} has too few whole words to write prompts with; "
                "name another with model.tokenizer"
            )
        one, other = (self._as_served(word) for word in self.words[:2])
        self._head = _common_start(one, other)
        self._tail = _common_start(one[::-1], other[::-1])[::-1]

    def made_up(self, numbers: list[int]) -> str:
        """Returns a prompt of as many tokens as there are `numbers`, which choose its words."""
        inside = numbers[len(self._head) : len(numbers) - len(self._tail)]
        if len(numbers) <= len(self._head) + len(self._tail):
            inside = numbers[-1:]
        return " ".join([self.words[number % len(self.words)] for number in inside])

    def own(self, job: Job, fresh_seed: int | None) -> str:
        """Returns the text of a prompt that the workload gave, with a new start if given a seed."""
        assert job.token_ids is not None
        ids = self._without_frame(list(job.token_ids[: job.prompt_tokens]))
        if fresh_seed is not None:
            ids = freshened(ids, list(self._word_ids.values()), fresh_seed)
        text = self._tokenizer.decode(ids, special_tokens=True)
        if job.stop_at_eos:  # the answer's length depends on the whole question
            return text
        room = max(job.prompt_tokens - len(self._head) - len(self._tail), 1)
        ids = self._encode(text)
        if len(ids) > room:
            return self._tokenizer.decode(ids[:room], special_tokens=True)
        return text + f" {self.words[0]}" * (room - len(ids))

    def _find_words(self, vocab: int) -> dict[str, int]:
        """Returns each word, with the id that it has after a space."""
        found = {}
        pieces = {self._tokenizer.decode([token]).strip() for token in range(vocab)}
        for piece in sorted(pieces):
            if piece.isascii() and piece.isalpha():
                twice = self._encode(f"{piece} {piece}")
                if len(twice) == 2:
                    found[piece] = twice[1]
        return found

    def _without_frame(self, ids: list[int]) -> list[int]:
        """Takes off what the server will put on again."""
        if ids[: len(self._head)] == self._head:
            ids = ids[len(self._head) :]
        if self._tail and ids[-len(self._tail) :] == self._tail:
            ids = ids[: -len(self._tail)]
        return ids

    def _as_served(self, text: str) -> list[int]:
        return self._tokenizer.encode(as_chat(text) if self._chat else text)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, special_tokens=False)


def as_chat(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def _common_start(one: Sequence[int], other: Sequence[int]) -> list[int]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [token for token, _ in pairs]
