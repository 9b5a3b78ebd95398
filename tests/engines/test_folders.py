"""Folders whose files disagree, or are missing, through the Python API."""

import asyncio
import json
from unittest.mock import patch

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from engines import Engine
from engines.models.end_tokens import end_token_ids, tokenizer_of
from engines.models.text import Tokenizer
from experiments.config.compose import compose_setup
from research import InputError
from tests.engines.support import deploy

PROMPT = [5, 17, 40, 3, 99]
MAX_TOKENS = 8


def generated_by_engine(folder, prompt=PROMPT):
    async def main():
        backend = {"kernels": "reference", "dtype": "float32"}
        async with Engine(folder, backend=backend, kv={"blocks": 4}) as engine:
            return [token.id async for token in engine.generate(prompt, max_tokens=MAX_TOKENS)]

    return asyncio.run(main())


def generated_by_transformers(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = torch.tensor([PROMPT])
    (tokens,) = model.generate(prompt, do_sample=False, max_new_tokens=MAX_TOKENS, **options)
    return tokens[len(PROMPT) :].tolist()


def save_tokenizer(folder, end_token):
    vocab = {f"w{index}": index for index in range(101)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token=f"w{end_token}"
    )
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("name", ["llama3", "gpt2"])
@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_stored_head_is_used_though_the_config_says_tied(tiny, tmp_path, name, keeps_embedding):
    model, _ = tiny(name)
    assert model.config.tie_word_embeddings
    embedding = model.get_input_embeddings().weight
    tensors = {
        key: tensor.data
        for key, tensor in model.named_parameters()
        if keeps_embedding or tensor is not embedding
    }
    tensors["lm_head.weight"] = embedding.data.flip(0)
    save_file(tensors, tmp_path / "model.safetensors")
    model.config.save_pretrained(tmp_path)
    assert generated_by_engine(tmp_path) == generated_by_transformers(tmp_path)


@pytest.mark.parametrize("named_in", ["tokenizer_config.json", "special_tokens_map.json"])
def test_an_end_token_that_only_the_tokenizer_names_ends_the_output(tiny, tmp_path, named_in):
    model, _ = tiny()
    model.save_pretrained(tmp_path)
    end_token = generated_by_transformers(tmp_path)[3]
    save_tokenizer(tmp_path, end_token)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / named_in).write_text(json.dumps({"eos_token": f"w{end_token}"}))
    want = generated_by_transformers(tmp_path, eos_token_id=end_token)
    assert generated_by_engine(tmp_path) == want


def test_the_end_token_is_that_of_the_tokenizer_in_use(tiny, tmp_path):
    _, folder = tiny()
    save_tokenizer(tmp_path, end_token=7)
    setup = compose_setup(["backend=engine", f"model.path={folder}", f"model.tokenizer={tmp_path}"])
    assert end_token_ids(setup.checkpoint, tokenizer_of(setup.checkpoint)) == {7}


def test_the_tokenizer_is_loaded_once(tiny, tmp_path):
    model, _ = tiny()
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path, end_token=7)
    loader = transformers.AutoTokenizer
    with patch.object(loader, "from_pretrained", wraps=loader.from_pretrained) as load:
        assert generated_by_engine(tmp_path, "w5") == generated_by_engine(tmp_path, [5])
    assert load.call_count == 2  # for two engines


def test_a_missing_draft_model_or_tokenizer_is_named_by_its_own_key(tiny):
    _, folder = tiny()
    with pytest.raises(InputError, match=r"^speculation\.draft_model: there is no file"):
        deploy(folder, speculation={"draft_tokens": 2, "draft_model": "./absent"})
    with pytest.raises(InputError, match=r"^model\.tokenizer: there is no file"):
        Tokenizer("./absent")


def test_token_ids_need_no_tokenizer(tiny):
    _, folder = tiny()
    assert generated_by_engine(folder) == generated_by_transformers(folder)
    with pytest.raises(InputError, match="has no tokenizer, so the prompt must be token ids"):
        generated_by_engine(folder, "text")


def test_a_broken_tokenizer_is_named_and_token_ids_still_work(tiny, tmp_path, caplog):
    model, _ = tiny()
    model.save_pretrained(tmp_path)
    want = generated_by_transformers(tmp_path)
    save_tokenizer(tmp_path, end_token=7)
    (tmp_path / "tokenizer.json").write_text('{"version": ')
    assert generated_by_engine(tmp_path) == want
    assert f"only token ids will work: cannot load the tokenizer of {tmp_path}" in caplog.text


def test_an_end_token_that_is_no_token_is_ignored_or_named(tiny, tmp_path):
    model, _ = tiny()
    model.save_pretrained(tmp_path)
    want = generated_by_transformers(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": -1}')
    assert generated_by_engine(tmp_path) == want
    for wrong in ("73", [None], [[73]]):
        (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": wrong}))
        with pytest.raises(InputError, match=r"generation_config\.json of .*: eos_token_id must"):
            generated_by_engine(tmp_path)
