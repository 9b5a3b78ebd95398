"""Sampling, stopping and the Python API."""

import asyncio

import numpy as np
import pytest
import torch
import transformers

from engines import Engine
from engines.executor.drafts import look_up
from engines.executor.sampler import Draw, sample
from engines.runtime.output import Output
from research import HeadwayError, InputError
from research.core import Sample
from research.policies import FCFS
from research.workloads.job import Job, Sampling
from tests.engines.support import GPU

DEVICE = "cuda" if GPU else "cpu"


def draws(probabilities, count, temperature=1.0, **settings):
    """The tokens that one request samples at `count` positions, each with these probabilities."""
    logits = torch.tensor(probabilities, device=DEVICE).log().repeat(count, 1)
    sampling = Sampling(temperature=temperature, **settings)
    return np.array(
        sample(logits, [Draw(sampling, position) for position in range(count)]).tolist()
    )


def test_drafts_leave_the_distribution_alone():
    """A draft is kept only if the target chose it too, and sharing the noise makes that likely."""
    target = draws([0.1, 0.6, 0.3], 40_000)
    draft = draws([0.6, 0.3, 0.1], 40_000)
    np.testing.assert_allclose(np.bincount(target) / 40_000, [0.1, 0.6, 0.3], atol=0.01)
    # Two Gumbel-max draws with shared noise agree on i with probability
    # 1 / sum_j max(p_j / p_i, q_j / q_i).
    assert (target == draft).mean() == pytest.approx(1 / 10 + 1 / 3.5 + 1 / 10, abs=0.01)


@pytest.mark.parametrize(
    "temperature, top_k, top_p", [(0.5, None, 1.0), (1.0, 2, 1.0), (1.0, None, 0.75), (2.0, 4, 0.6)]
)
def test_sampling_follows_transformers_warpers(temperature, top_k, top_p):
    probabilities = [0.05, 0.4, 0.1, 0.3, 0.15]
    scores = torch.tensor([probabilities]).log() / temperature
    scores = transformers.TopKLogitsWarper(top_k or 5)(None, scores)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    tokens = draws(probabilities, 10_000, temperature=temperature, top_k=top_k, top_p=top_p)
    seen = np.bincount(tokens, minlength=5) / 10_000
    np.testing.assert_allclose(seen, scores.softmax(1)[0], atol=0.02)
    assert (seen > 0).tolist() == scores[0].isfinite().tolist()


def test_a_tiny_temperature_is_greedy():
    assert set(draws([0.3, 0.4, 0.3], 50, temperature=1e-9)) == {1}


@pytest.mark.parametrize("limit, kept, stopped", [(9, [5, 2], True), (1, [5], False)])
def test_accepted_drafts_stop_at_eos_and_at_the_limit(limit, kept, stopped):
    output = Output(Job("x", 1, limit, stop_at_eos=True), prompt=[0], eos={2}, stream=None)
    assert output.extend([5, 2, 6, 7]) == Sample(len(kept), kept, stopped)
    assert output.token_ids == [0, *kept]


def test_ngram_lookup_proposes_what_followed_the_latest_longest_match():
    assert look_up([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], 2) == [4, 9]
    assert look_up([7, 55296, 7, 55296], 3) == [7, 55296, 7]
    assert look_up([1, 2, 3], 2) == []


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
            ]:
                with pytest.raises(InputError, match=message):
                    await text_of(engine.generate(prompt, **options))
            with pytest.raises(HeadwayError, match=r"kv\.blocks is 32"):
                await text_of(engine.generate("a", max_tokens=600))

            (scheduler,) = engine._frontend.service.cluster.schedulers
            long_output = engine.generate("Once", max_tokens=400, ignore_eos=True)
            consumer = asyncio.create_task(text_of(long_output))
            while not scheduler.load().running:
                await asyncio.sleep(0.001)
            consumer.cancel()
            await text_of(engine.generate("a", max_tokens=3))
            assert scheduler.record.sequences[-2].status == "aborted"
            assert scheduler.load().free_kv_tokens == 32 * scheduler.limits.block_size

    asyncio.run(main())


@pytest.mark.downloads
def test_when_the_model_raises_everyone_gets_an_error_at_once(monkeypatch):
    async def main():
        async with Engine(policy=FCFS(max_batch_size=2), kv={"blocks": 32}) as engine:
            model = engine._frontend.service.devices.model
            monkeypatch.setattr(model, "logits", lambda rows: 1 / 0)
            texts = [text_of(engine.generate("a")) for _ in range(3)]
            for answer in await asyncio.gather(*texts, return_exceptions=True):
                assert isinstance(answer, HeadwayError)
                assert "division by zero" in str(answer)
            with pytest.raises(HeadwayError, match="has stopped"):
                await text_of(engine.generate("a"))

    asyncio.run(main())
