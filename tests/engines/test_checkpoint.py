"""Finding a model in the hub's cache, with the network switched off."""

import json

import huggingface_hub
import pytest

from engines.models.checkpoint import Checkpoint
from engines.models.end_tokens import end_token_ids, tokenizer_of
from research import InputError

NAME = "someone/tiny"
COMMIT = "c0ffee" + "0" * 34
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
FILES = {
    "config.json": json.dumps({"eos_token_id": 1}),
    "generation_config.json": json.dumps({"eos_token_id": [2, 3]}),
    **dict.fromkeys(SHARDS, "weights"),
}


class Hub:
    """The real client reads a cache in `folder`. What would go to the network comes here."""

    def __init__(self, folder):
        self.downloads = 0
        self.reachable = True
        self.repo = folder / "models--someone--tiny"
        self.snapshot = self.repo / "snapshots" / COMMIT
        self._folder = folder
        self._client = huggingface_hub.snapshot_download

    def cache(self, names):
        self.snapshot.mkdir(parents=True, exist_ok=True)
        (self.repo / "refs").mkdir(exist_ok=True)
        (self.repo / "refs" / "main").write_text(COMMIT)
        for name in names:
            (self.snapshot / name).write_text(FILES[name])

    def snapshot_download(self, name, *, local_files_only=False, **options):
        if not local_files_only:
            if not self.reachable:
                raise ConnectionError("no route to the hub\nand a long explanation")
            self.downloads += 1
            self.cache(FILES)
        return self._client(name, cache_dir=self._folder, local_files_only=True, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path.resolve())
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return hub


def test_a_cached_model_opens_without_the_network(hub):
    hub.cache(FILES)
    hub.reachable = False
    checkpoint = Checkpoint.open(NAME)
    assert checkpoint.weight_files() == [hub.snapshot / shard for shard in SHARDS]
    assert end_token_ids(checkpoint, tokenizer_of(checkpoint)) == {1, 2, 3}


@pytest.mark.parametrize("cached", [[], ["config.json"], ["config.json", SHARDS[0]]])
def test_an_interrupted_download_is_finished_once(hub, cached):
    if cached:
        hub.cache(cached)
    for _ in range(2):
        assert [file.name for file in Checkpoint.open(NAME).weight_files()] == SHARDS
    assert hub.downloads == 1


def test_an_interrupted_download_is_not_loaded_when_the_hub_is_out_of_reach(hub):
    hub.cache(["config.json", SHARDS[0]])
    hub.reachable = False
    with pytest.raises(InputError, match=r"could not be fetched .*: no route to the hub$"):
        Checkpoint.open(NAME).weight_files()


def test_a_generation_config_that_the_cache_never_asked_for_is_fetched_once(hub):
    hub.cache(["config.json", *SHARDS])
    for _ in range(2):
        assert Checkpoint.open(NAME).generation_config() == {"eos_token_id": [2, 3]}
    assert hub.downloads == 1


def test_a_generation_config_that_is_known_not_to_exist_is_not_asked_for(hub):
    hub.cache(["config.json", *SHARDS])
    absent = hub.repo / ".no_exist" / COMMIT  # as transformers leaves it
    absent.mkdir(parents=True)
    (absent / "generation_config.json").touch()
    assert Checkpoint.open(NAME).generation_config() == {}
    assert hub.downloads == 0


def test_a_model_opens_without_a_generation_config_when_the_hub_is_out_of_reach(hub):
    hub.cache(["config.json", *SHARDS])
    hub.reachable = False
    checkpoint = Checkpoint.open(NAME)
    assert end_token_ids(checkpoint, tokenizer_of(checkpoint)) == {1}
