"""Streaming text: split characters, stop strings, and what the prompt changes."""

import random

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from engines.models.text import Tokenizer
from engines.models.text_stream import TextStream
from tests.engines.support import SMOLLM2

SMILE = "\U0001f600"
WORDS = ["a", "b", "ab", "cd", "ef", "\u2581", "\u2581is", "\u2581it"]


def llama2_like():
    """A tokenizer with byte fallback that drops a text's leading space. Ids below 256 are bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + WORDS
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("\u2581", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return tokenizer


TOKENIZER = llama2_like()


def ids_of(*pieces):
    """A string is one token, and bytes are a token each."""
    ids = []
    for piece in pieces:
        if isinstance(piece, bytes):
            ids += piece
        else:
            ids.append(TOKENIZER.token_to_id(piece.replace(" ", "\u2581")))
    return ids


def push_all(stream, ids):
    texts = []
    for count, token in enumerate(ids, 1):
        texts.append(stream.push(token, last=count == len(ids)))
        if stream.stopped:
            break
    return texts


def streamed(*pieces, stop=(), prompt=(), min_tokens=0):
    stream = TextStream(TOKENIZER, stop, ids_of(*prompt), min_tokens)
    return push_all(stream, ids_of(*pieces))


def test_a_character_split_over_tokens_streams_whole():
    assert streamed("a", SMILE.encode(), "b") == ["a", "", "", "", SMILE, "b"]


def test_half_a_character_comes_out_with_the_last_token():
    assert streamed("a", b"\xf0") == ["a", "\ufffd"]
    assert streamed("a", b"\xf0", "</s>") == ["a", "", "\ufffd"]


def test_no_part_of_a_stop_string_leaks():
    assert streamed("ab", "cd", "ef", stop=["bcde"]) == ["a", "", ""]
    assert "".join(streamed("ab", "cd", "ef", stop=["fg"])) == "abcdef"


def test_a_stop_string_counts_only_if_it_ends_after_min_tokens():
    assert "".join(streamed("ab", "cd", "ab", "ef", stop=["b"], min_tokens=2)) == "abcda"
    assert streamed("ab", "cd", "ef", stop=["de"], min_tokens=2) == ["ab", "c", ""]
    # The "c" is held back as the start of the longer one.
    assert "".join(streamed("cd", "ab", stop=["c", "cde"], min_tokens=1)) == "cdab"


def test_a_token_that_ends_a_stop_string_and_begins_a_character_stops_at_once():
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((spelled, _),) = byte_level.pre_tokenize_str(f"ab{SMILE}")
    tokenizer = tokenizers.Tokenizer(models.BPE({spelled[:3]: 0}, []))
    tokenizer.decoder = decoders.ByteLevel()
    stream = TextStream(tokenizer, ["b"])
    assert stream.push(0) == "a"
    assert stream.stopped


@pytest.mark.parametrize(
    "prompt",
    [
        ["a"],
        ["a", "</s>"],
        ["\u65e5\u672c".encode()],  # its last few tokens begin inside a character
        ["ab", SMILE.encode()[:2]],  # it ends inside one
    ],
)
def test_output_keeps_its_leading_space_after_a_prompt_and_repeats_none_of_it(prompt):
    assert streamed(" it", " is", prompt=prompt) == [" it", " is"]


def test_an_invalid_byte_after_a_character_of_bytes_does_not_end_the_stream():
    texts = streamed("\u00e9".encode(), b"\xff", " it", " is")
    assert texts == ["", "\u00e9", "", "\ufffd it", " is"]


@pytest.mark.downloads
def test_streamed_text_equals_unstreamed_text_with_a_real_tokenizer():
    tokenizer = Tokenizer(SMOLLM2)
    text = "na\u00efve \U0001f9d1\u200d\U0001f680 \u65e5\u672c\u8a9e  x\n"
    assert "".join(push_all(tokenizer.stream(), tokenizer.encode(text))) == text

    rng = random.Random(0)
    for _ in range(300):  # the first ids are special tokens and single bytes
        prompt = rng.choices(range(400), k=5)
        output = rng.choices(range(400), k=12)
        texts = push_all(tokenizer.stream(context=prompt), output)
        assert "".join(texts) == tokenizer.decode(output)
