"""The reference sampler against transformers and statistics, and the tuned ones against it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from engines.kernels import choose_kernels, sampling
from engines.kernels.sampling import Draws
from tests.engines.support import ALL_KERNELS, GPU, needs_triton, settings
from tests.engines.test_kernels import SHAPE, TUNED


def sample(logits, rows, name="reference", dtype="float32"):
    """Each of `rows` is a temperature, a top-k, a top-p, a seed and a position."""
    shape = replace(SHAPE, vocab=logits.shape[1])
    kernels = choose_kernels(settings(name, dtype=dtype), shape, 16, "")
    draws = Draws(
        settings=torch.tensor([row[:3] for row in rows], dtype=torch.float32),
        seeds=torch.tensor([sampling.as_int64(row[3]) for row in rows]),
        positions=torch.tensor([row[4] for row in rows], dtype=torch.int32),
    )
    on_device = Draws(*(each.to(kernels.device) for each in draws))
    return kernels.sample(kernels.vector(logits), on_device).cpu().numpy()


def draws(probabilities, count, temperature=1.0, top_k=0, top_p=1.0):
    """The tokens that one request samples at `count` positions, each with these probabilities."""
    logits = torch.tensor(probabilities).log().repeat(count, 1)
    return sample(logits, [(temperature, top_k, top_p, 0, position) for position in range(count)])


def test_drafts_leave_the_distribution_alone():
    """A draft is kept only if the target chose it too, and sharing the noise makes that likely."""
    target = draws([0.1, 0.6, 0.3], 40_000)
    draft = draws([0.6, 0.3, 0.1], 40_000)
    np.testing.assert_allclose(np.bincount(target) / 40_000, [0.1, 0.6, 0.3], atol=0.01)
    # Two Gumbel-max draws with shared noise agree on i with probability
    # 1 / sum_j max(p_j / p_i, q_j / q_i).
    assert (target == draft).mean() == pytest.approx(1 / 10 + 1 / 3.5 + 1 / 10, abs=0.01)


@pytest.mark.parametrize(
    "temperature, top_k, top_p", [(0.5, 0, 1.0), (1.0, 2, 1.0), (1.0, 0, 0.75), (2.0, 4, 0.6)]
)
def test_sampling_follows_transformers_warpers(temperature, top_k, top_p):
    probabilities = [0.05, 0.4, 0.1, 0.3, 0.15]
    scores = torch.tensor([probabilities]).log() / temperature
    scores = transformers.TopKLogitsWarper(top_k or 5)(None, scores)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    tokens = draws(probabilities, 10_000, temperature, top_k, top_p)
    seen = np.bincount(tokens, minlength=5) / 10_000
    np.testing.assert_allclose(seen, scores.softmax(1)[0], atol=0.02)
    assert (seen > 0).tolist() == scores[0].isfinite().tolist()


def test_a_tiny_temperature_is_greedy():
    assert set(draws([0.3, 0.4, 0.3], 50, temperature=1e-9)) == {1}


def test_the_noise_is_gumbel_and_unrelated_across_seeds_positions_and_tokens():
    seeds, positions = torch.cartesian_prod(torch.arange(60), torch.arange(60)).T
    noise = sampling.gumbel_noise(seeds, positions, vocab=60).reshape(60, 60, 60).numpy()
    assert stats.kstest(noise.ravel(), "gumbel_r").pvalue > 0.01
    neighbours = [np.roll(noise, 1, axis) for axis in range(3)]
    neighbours.append(np.roll(noise, (1, -1), (0, 1)))  # as if the key were seed + position
    for other in neighbours:
        assert abs(np.corrcoef(noise.ravel(), other.ravel())[0, 1]) < 0.01


@pytest.mark.parametrize("name, dtype", TUNED)
def test_tuned_samplers_choose_the_references_tokens(name, dtype):
    """In 16 bits there are many ties, and the vocabulary ends within a block."""
    torch.manual_seed(0)
    rows = [
        (temperature, top_k, top_p, seed, seed % 1000)
        for temperature in (0.0, 0.6, 3.0)
        for top_k, top_p in [(0, 1), (1, 1), (40, 1), (0, 0.8), (0, 0), (300, 0.5), (9999, 0.99)]
        for seed in (7, 2**64 - 3)
    ]
    logits = (2 * torch.randn(len(rows), 4500)).to(getattr(torch, dtype))
    logits[:, ::9] = -torch.inf
    assert sample(logits, rows, name, dtype).tolist() == sample(logits, rows).tolist()


@pytest.mark.parametrize("name", ALL_KERNELS)
def test_broken_logits_still_give_a_token_of_the_vocabulary(name):
    """The token goes straight into the next step's embedding, where nothing checks it."""
    mixed = [[0, 0, torch.inf, 0, 0], [0, torch.nan, 99, 1, 0]]
    logits = torch.tensor([[torch.nan] * 5, [-torch.inf] * 5, *mixed])
    for row in [(0.0, 0, 1.0, 0, 0), (1.0, 2, 0.5, 0, 0)]:
        tokens = sample(logits, [row] * 4, name)
        assert set(tokens) <= set(range(5))
        assert tokens[2:].tolist() == [2, 2]


@needs_triton
def test_tritons_noise_is_the_references_in_the_far_tail_too():
    from tests.engines.noise_kernel import noise_of

    vocab = 1 << 17
    seeds, positions = torch.tensor([[5], [9]])
    device = "cuda" if GPU else "cpu"
    out = torch.empty(vocab, device=device)
    keys = sampling.keys_of(seeds, positions).to(device)
    noise_of[(vocab // 4096,)](keys, out, BLOCK=4096)
    (want,) = sampling.gumbel_noise(seeds, positions, vocab)
    assert want.max() > 10
    torch.testing.assert_close(out.cpu()[want > 0], want[want > 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ALL_KERNELS)
def test_tokens_that_tie_at_the_cut_are_all_kept(name):
    logits = torch.tensor([2.0, 1.0, 0.0, 1.0]).repeat(24, 1)
    rows = [(9.0, 2, 1.0, 0, position) for position in range(24)]
    assert set(sample(logits, rows, name)) == {0, 1, 3}
