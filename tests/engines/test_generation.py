"""Stopping, drafts and the Python API."""

import asyncio

import pytest

from engines import Engine
from engines.executor.drafts import look_up
from engines.runtime.service import Service
from research import HeadwayError, InputError
from research.cluster.cluster import Fleet
from research.policies import FCFS
from research.workloads.job import Job
from tests.engines.support import deploy


@pytest.mark.parametrize("limit, kept, stopped", [(9, [5, 2], True), (1, [5], False)])
def test_accepted_drafts_stop_at_eos_and_at_the_limit(tiny, monkeypatch, limit, kept, stopped):
    with deploy(tiny()[1]) as deployment:
        monkeypatch.setattr(deployment, "eos", {2})
        service = Service(deployment, Fleet([FCFS()]))
    history = [0]
    sequence = service.add(Job("x", 1, limit, stop_at_eos=True), history)
    assert service.take_tokens([sequence] * 4, [5, 2, 6, 7]) == ([sequence] if stopped else [])
    assert (sequence.output_ids, history) == (kept, [0, *kept])


def test_ngram_lookup_proposes_what_followed_the_latest_longest_match():
    assert look_up([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], 2) == [4, 9]
    assert look_up([7, 55296, 7, 55296], 3) == [7, 55296, 7]
    assert look_up([1, 2, 3], 2) == []


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"policy": "sjf"}, "policy must be an instance"),
        ({"policy": FCFS}, "policy must be an instance"),
        ({"backend": "cpu"}, "backend must be"),
        ({"kv": {"dtype": "fp8"}}, "cannot keep fp8"),
    ],
)
def test_a_bad_argument_is_refused_before_any_model_is_loaded(arguments, message):
    with pytest.raises(InputError, match=message):
        Engine(**arguments)


async def text_of(tokens):
    return "".join([token.text async for token in tokens])


@pytest.mark.downloads
def test_the_api_streams_stops_refuses_and_frees():
    async def main():
        async with Engine(backend={"dtype": "float32"}, kv={"blocks": 32}) as engine:
            chat = [{"role": "user", "content": "What is the capital of France?"}]
            tokens = [token async for token in engine.generate(chat)]
            assert "".join(token.text for token in tokens) == "The capital of France is Paris."
            *earlier, last = tokens
            assert all(token.finish_reason is None for token in earlier)
            assert last.finish_reason == "stop"
            assert await text_of(engine.generate(chat, stop="nce is")) == "The capital of Fra"

            for prompt, options, message in [
                ([-1], {}, "token id -1"),
                ("", {}, "empty"),
                ("a", {"max_tokens": 0}, "max_tokens"),
                ("a", {"stop": 5}, "stop must be a list of strings"),
                ("a", {"tenant": ["x"]}, "tenant"),
            ]:
                with pytest.raises(InputError, match=message):
                    await text_of(engine.generate(prompt, **options))
            with pytest.raises(HeadwayError, match=r"kv\.blocks is 32"):
                await text_of(engine.generate("a", max_tokens=600))

            (scheduler,) = engine._service.cluster.schedulers
            long_output = engine.generate("Once", max_tokens=400, ignore_eos=True)
            consumer = asyncio.create_task(text_of(long_output))
            while not scheduler.load().running:
                await asyncio.sleep(0.001)
            (cancelled,) = engine._service.outputs
            consumer.cancel()
            await text_of(engine.generate("a", max_tokens=3))
            assert cancelled.status == "aborted"
            assert not scheduler.record.sequences
            assert scheduler.load().free_kv_tokens == 32 * scheduler.limits.block_size

    asyncio.run(main())


@pytest.mark.downloads
def test_when_the_model_raises_everyone_gets_an_error_at_once(monkeypatch):
    async def main():
        async with Engine(policy=FCFS(max_batch_size=2), kv={"blocks": 32}) as engine:
            model = engine._service.devices.model
            monkeypatch.setattr(model, "sample", lambda rows, decodes: 1 / 0)
            texts = [text_of(engine.generate("a")) for _ in range(3)]
            for answer in await asyncio.gather(*texts, return_exceptions=True):
                assert isinstance(answer, HeadwayError)
                assert "division by zero" in str(answer)
            with pytest.raises(HeadwayError, match="has stopped"):
                await text_of(engine.generate("a"))

    asyncio.run(main())
