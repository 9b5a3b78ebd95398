"""What vLLM's engine runs on in these tests: a platform with no device, and a fake model.

Import it before the rest of vLLM. The model writes each token's context into its slot of the block
tables that vLLM sends, and checks all that a request reads, so a block in two hands shows.
"""

import os
import random
import zlib
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import MappingProxyType

os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")

import torch
import vllm.platforms


class FakePlatform(vllm.platforms.Platform):
    _enum = vllm.platforms.PlatformEnum.OOT
    device_name = "fake"
    device_type = "cpu"
    supported_dtypes = (torch.bfloat16,)

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True


vllm.platforms._current_platform = FakePlatform()

from vllm.model_executor.models import ModelRegistry  # noqa: E402
from vllm.v1 import kv_cache_interface as kv  # noqa: E402
from vllm.v1.core import single_type_kv_cache_manager as managers  # noqa: E402
from vllm.v1.executor.abstract import Executor  # noqa: E402
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput  # noqa: E402

WINDOW = 24
VOCABULARY = 100_000
HEADS = {"num_kv_heads": 1, "head_size": 8, "dtype": torch.bfloat16}


class FakeLlama(torch.nn.Module):
    """Has the methods by which vLLM knows a generative model. The real one needs a GPU to load."""

    supports_pp = True
    supports_lora = True
    packed_modules_mapping = embedding_modules = MappingProxyType({})

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions, intermediate_tensors=None): ...
    def compute_logits(self, hidden_states): ...
    def make_empty_intermediate_tensors(self, batch_size, dtype, device): ...


ModelRegistry.register_model("LlamaForCausalLM", FakeLlama)


def token_at(request_id, position):
    """No request has a token twice, so its last can serve as its stop token."""
    return (zlib.crc32(request_id.encode()) + position) % VOCABULARY


@dataclass
class Held:
    """What a worker keeps of a request."""

    tokens: list
    computed: int
    tables: list
    contexts: list = field(default_factory=list)  # at each position, a digest of all up to it


class FakeExecutor(Executor):
    supports_pp = True
    layers = ("full",)
    checks_slots = True

    def _init_executor(self):
        self.held = {}
        self.slots = {}
        self.groups = []
        self.sampled = {}
        self.random = random.Random(0)

    @classmethod
    def supports_async_scheduling(cls):
        return True

    def check_health(self): ...

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        workers = self.parallel_config.world_size
        answers = {"determine_available_memory": 2**30, "get_supported_tasks": ("generate",)}
        if method == "compile_or_warm_up_model":
            return []
        return [answers.get(method)] * workers

    def get_supported_kv_cache_layouts(self):
        return [["LBNHC"]]

    def get_kv_cache_layer_configs(self):
        spec = kv.AttentionSpec(block_size=self.cache_config.block_size, **HEADS)
        state = kv.MambaSpec(**_state_like(spec))
        kinds = {
            "full": (managers.FullAttentionManager.config(), spec),
            "window": (managers.SlidingWindowManager.config(sliding_window=WINDOW), spec),
            "state": (managers.MambaManager.config(enable_prefix_caching=True), state),
        }
        layers = {kind: kv.KVCacheLayerConfig(*kinds[kind]) for kind in self.layers}
        return [layers] * self.parallel_config.world_size

    def get_kv_cache_specs(self):
        """The same, as vLLM 0.26 asks for it."""
        heads = {"block_size": self.cache_config.block_size, **HEADS}
        full = kv.FullAttentionSpec(**heads)
        kinds = {
            "full": full,
            "window": kv.SlidingWindowSpec(**heads, sliding_window=WINDOW),
            "state": kv.MambaSpec(**_state_like(full)),
        }
        return [{kind: kinds[kind] for kind in self.layers}] * self.parallel_config.world_size

    def initialize_from_config(self, kv_cache_configs):
        self.groups = [
            next(iter(group.layer_names)) for group in kv_cache_configs[0].kv_cache_groups
        ]

    def execute_model(self, scheduler_output, non_block=False):
        self._update(scheduler_output)
        drafts = scheduler_output.scheduled_spec_decode_tokens
        self.sampled = {
            id: self._run(id, width, len(drafts.get(id, ())))
            for id, width in scheduler_output.num_scheduled_tokens.items()
        }
        return _done(None if self.sampled else self._output())

    def sample_tokens(self, grammar_output, non_block=False):
        return _done(self._output()) if non_block else self._output()

    def take_draft_token_ids(self):
        ids = [id for id, tokens in self.sampled.items() if tokens]
        most = self.speculative_config.num_speculative_tokens
        return DraftTokenIds(ids, [[0] * self.random.randint(0, most) for _ in ids])

    def _output(self):
        fields = {
            "req_ids": list(self.sampled),
            "sampled_token_ids": [list(tokens) for tokens in self.sampled.values()],
        }
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # in vLLM 0.26
            fields["req_id_to_index"] = {id: index for index, id in enumerate(self.sampled)}
        return ModelRunnerOutput(**fields)

    def _update(self, output):
        for id in [*output.finished_req_ids, *output.preempted_req_ids]:
            self.held.pop(id, None)
        for new in output.scheduled_new_reqs:
            tables = [list(table) for table in new.block_ids]
            # vLLM 0.26 sends its older model runner only the prompt.
            tokens = new.prefill_token_ids or new.prompt_token_ids
            self.held[new.req_id] = Held(list(tokens), new.num_computed_tokens, tables)
        cached = output.scheduled_cached_reqs
        for id, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, more in zip(self.held[id].tables, blocks or (), strict=False):
                table += more
        assert len(self.held) <= self.scheduler_config.max_num_seqs

    def _run(self, id, width, drafts):
        held = self.held[id]
        start = held.computed
        held.computed += width - drafts
        assert held.computed <= len(held.tokens)
        sampled = []
        if held.computed == len(held.tokens):
            accepted = self.random.randint(0, drafts) if drafts else 0
            sampled = [token_at(id, held.computed + each) for each in range(1 + accepted)]
            held.tokens += sampled
            held.computed += accepted
        if self.checks_slots:
            self._attend(held, start)
        return sampled

    def _attend(self, held, start):
        contexts = held.contexts
        for token in held.tokens[len(contexts) : held.computed]:
            contexts.append(hash((*contexts[-1:], token)))
        block_size = self.cache_config.block_size
        for kind, table in zip(self.groups, held.tables, strict=True):
            if kind == "state":
                continue
            first = max(start - WINDOW + 1, 0) if kind == "window" else 0
            for position in range(first, held.computed):
                slot = (table[position // block_size], position % block_size)
                if position >= start:
                    self.slots[slot] = (kind, contexts[position])
                assert self.slots.get(slot) == (kind, contexts[position])


def _state_like(attention):
    """A recurrent state that fills one block, as vLLM arranges for a real model."""
    shapes = ((attention.page_size_bytes // 2,),)
    return {"block_size": attention.block_size, "shapes": shapes, "dtypes": (torch.bfloat16,)}


def _done(result):
    future = Future()
    future.set_result(result)
    return future
