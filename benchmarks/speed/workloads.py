"""What is trained: models, the tokens of a step, and the arithmetic that they call for."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

LEARNING_RATE, WEIGHT_DECAY, MAX_GRAD_NORM = 1e-5, 0.01, 1.0
LORA_RANK = 16
MICRO_BATCH_TOKENS = 16384  # for which a layer is timed alone, as `train` runs it on an H200
EXPERT_MICRO_BATCH_TOKENS = 65536


@dataclass(frozen=True, kw_only=True)
class Model:
    """Parameters are counted in matrices only. Norms and biases would add less than 0.1%."""

    model_type: str
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    layers: int
    vocabulary: int
    head_width: int = 128
    experts: int = 0
    active_experts: int = 0
    window: int = 0  # of attention, in every second layer
    tied: bool = False
    mxfp4: bool = False  # whether its experts are kept in that
    shared_layers: bool = False  # whether all layers of its store have the same files

    @property
    def attention_matrices(self) -> list[tuple[int, int]]:
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        return [(self.hidden, queries), (self.hidden, keys), (self.hidden, keys), (queries, self.hidden)]

    @property
    def mlp_matrices(self) -> list[tuple[int, int]]:
        return [(self.hidden, self.intermediate), (self.hidden, self.intermediate), (self.intermediate, self.hidden)]

    @property
    def layer_parameters(self) -> int:
        return self._layer_parameters(self.experts or 1)

    @property
    def active_layer_parameters(self) -> int:
        return self._layer_parameters(self.active_experts or 1)

    @property
    def head_parameters(self) -> int:
        """The embedding has as many."""
        return self.hidden * self.vocabulary

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + (1 if self.tied else 2) * self.head_parameters

    @property
    def weight_bytes(self) -> int:
        """MXFP4 has four bits for a value, and a byte for the scale of 32."""
        quantised = self.mxfp4 * self.layers * self.experts * sum(a * b for a, b in self.mlp_matrices)
        return 2 * (self.parameters - quantised) + quantised * 17 // 32

    def config(self) -> dict[str, Any]:
        experts = {"num_local_experts": self.experts, "num_experts_per_tok": self.active_experts}
        return {
            "model_type": self.model_type,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_width,
            "num_hidden_layers": self.layers,
            "vocab_size": self.vocabulary,
            "sliding_window": self.window or None,
            "tie_word_embeddings": self.tied,
            "use_cache": False,
            "dtype": "bfloat16",
            **(experts if self.experts else {}),
            **({"quantization_config": {"quant_method": "mxfp4"}} if self.mxfp4 else {}),
        }

    def tiny(self) -> "Model":
        small = {"hidden": 64, "intermediate": 128, "heads": 4, "kv_heads": 2, "head_width": 16, "vocabulary": 256}
        limits = {"layers": 3, "experts": 4, "active_experts": 2, "window": 8}
        return replace(self, **small, **{name: min(getattr(self, name), most) for name, most in limits.items()})

    def _layer_parameters(self, mlps: int) -> int:
        attention, mlp = (sum(a * b for a, b in each) for each in (self.attention_matrices, self.mlp_matrices))
        return attention + mlps * mlp + self.hidden * self.experts


class Example(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray


class Given(NamedTuple):
    """What a run has made for a workload of chats."""

    source: Path  # the model and its tokenizer
    file: Path
    rows: list[Example]  # of its first steps


@dataclass(frozen=True)
class Workload:
    name: str
    model: Model
    sequences: int
    length: int = 2048
    short_warm_up: bool = False  # a step takes so long that those before the timed one get shorter rows
    chats: bool = False  # each step has new rows, of at most `length`
    packing: str = "off"
    pretrained: bool = False
    pairs: bool = False  # for DPO: each chat's answer is chosen, and the next one's rejected
    lora: bool = False  # of rank LORA_RANK, on all linear layers
    given: Given | None = field(default=None, compare=False, repr=False)

    @property
    def tokens(self) -> int:
        return self.sequences * self.length

    @property
    def hidden_bytes(self) -> int:
        return 2 * self.tokens * self.model.hidden

    @property
    def layer_flops(self) -> int:
        """6 x parameters x tokens, of the decoder layers. Under LoRA they have no gradient, which makes it 4."""
        return (4 if self.lora else 6) * self.model.layers * self.model.active_layer_parameters * self.tokens

    @property
    def head_flops(self) -> int:
        return (4 if self.lora else 6) * self.model.head_parameters * self.tokens

    @property
    def model_flops(self) -> float:
        """With the head and causal attention, and without any recompute."""
        model, window = self.model, min(self.model.window, self.length)
        windowed = (model.layers + 1) // 2 if window else 0
        scores = (model.layers - windowed) * self.length**2 / 2 + windowed * (window * self.length - window**2 / 2)
        return self.layer_flops + self.head_flops + 12 * self.sequences * scores * model.heads * model.head_width

    def rows(self) -> np.ndarray:
        """Every step of every system has these tokens, so a falling loss shows that the updates land."""
        return np.random.default_rng(0).integers(0, self.model.vocabulary, (self.sequences, self.length))

    def step_rows(self, step: int) -> list[Example]:
        if not self.chats:
            return [Example(row, row) for row in self.rows()]
        return self.given.rows[step * self.sequences : (step + 1) * self.sequences]

    def step_tokens(self, step: int) -> int:
        """Without padding."""
        return sum(len(row.input_ids) for row in self.step_rows(step))

    def step_flops(self, step: int) -> float:
        return sum(replace(self, sequences=1, length=len(row.input_ids)).model_flops for row in self.step_rows(step))

    def trial(self) -> "Workload":
        """What is timed alone. Workloads that differ only in depth, vocabulary or batch share it."""
        tokens = EXPERT_MICRO_BATCH_TOKENS if self.model.experts else MICRO_BATCH_TOKENS
        sequences = max(1, min(self.sequences, tokens // self.length))
        model = replace(self.model, layers=2 if self.model.window else 1, vocabulary=256, mxfp4=False)
        return Workload("trial", model, sequences, self.length, lora=self.lora)

    def tiny(self) -> "Workload":
        sequences, length = max(1, min(8, self.sequences // 4)), 32 if self.sequences > 1 else 256
        return replace(self, model=self.model.tiny(), sequences=sequences, length=length, pretrained=False)


_7B = Model(model_type="qwen2", hidden=3584, intermediate=18944, heads=28, kv_heads=4, layers=28, vocabulary=152064)
_14B = Model(model_type="qwen2", hidden=5120, intermediate=13824, heads=40, kv_heads=8, layers=2, vocabulary=152064)
_32B = replace(_14B, intermediate=27648, layers=64, shared_layers=True)
_72B = Model(model_type="qwen2", hidden=8192, intermediate=29568, heads=64, kv_heads=8, layers=2, vocabulary=152064)
_123B = Model(model_type="mistral", hidden=12288, intermediate=28672, heads=96, kv_heads=8, layers=2, vocabulary=32768)
_GPT_OSS = Model(
    model_type="gpt_oss", hidden=2880, intermediate=2880, heads=64, kv_heads=8, head_width=64,
    experts=128, active_experts=4, window=128, layers=2, vocabulary=32000,
)  # fmt: skip
_REFERENCE, _LONG = (replace(_7B, layers=layers, vocabulary=32000) for layers in (8, 2))
_FOR_CHATS = replace(_REFERENCE, model_type="llama", vocabulary=49152)  # RoundPipe has no preset for Qwen2
_SMOLLM2 = Model(
    model_type="llama", hidden=576, intermediate=1536, heads=9, kv_heads=3, head_width=64, layers=30, vocabulary=49152,
    tied=True,
)  # fmt: skip

_WORKLOADS = [
    Workload("32k", _REFERENCE, 16),
    Workload("256k", _REFERENCE, 128),
    Workload("14b", replace(_14B, layers=6, vocabulary=32000), 16),
    Workload("14b-full-vocabulary", _14B, 16),
    Workload("14b-large-batch", _14B, 256, short_warm_up=True),
    Workload("7b", _7B, 16),
    Workload("32b", _32B, 16),
    Workload("72b", _72B, 512, short_warm_up=True),
    Workload("123b", _123B, 512, short_warm_up=True),
    Workload("gpt-oss", _GPT_OSS, 2048, short_warm_up=True),
    Workload("512k", _LONG, 1, 1 << 19, short_warm_up=True),
    Workload("1m", _LONG, 1, 1 << 20, short_warm_up=True),
    Workload("deep-256k", _REFERENCE, 1, 1 << 18, short_warm_up=True),
    Workload("deep-512k", replace(_REFERENCE, layers=4), 1, 1 << 19, short_warm_up=True),
    Workload("chats", _FOR_CHATS, 64, chats=True),
    Workload("chat-blocks", _FOR_CHATS, 16, chats=True, packing="concat"),
    Workload("pairs", _FOR_CHATS, 32, chats=True, pairs=True),
    Workload("lora-chats", _FOR_CHATS, 64, chats=True, lora=True),
    Workload("lora-chats-256k", _FOR_CHATS, 512, chats=True, lora=True),  # only about 200,000 tokens
    Workload("lora-chats-680", _FOR_CHATS, 680, chats=True, lora=True),
    Workload(
        "lora-gpt-oss", replace(_GPT_OSS, layers=36, vocabulary=201088, mxfp4=True, shared_layers=True), 64, lora=True
    ),
    Workload("lora-123b", replace(_123B, layers=88, shared_layers=True), 16, lora=True),
    Workload("small-chats", _SMOLLM2, 64, chats=True, pretrained=True),
]
WORKLOADS = {workload.name: workload for workload in _WORKLOADS}
