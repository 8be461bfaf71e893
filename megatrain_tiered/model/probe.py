"""Before an architecture is trusted, a shrunken copy is run stage by stage and compared with plain autograd."""

import copy
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode

from megatrain_tiered.errors import MegatrainError, ModelError
from megatrain_tiered.model.attention import EAGER, STREAMED, Documents
from megatrain_tiered.model.loss import RouterLoss
from megatrain_tiered.model.skeleton import auto_class, build_skeleton, first_line, set_buffer
from megatrain_tiered.model.slices import SlicedLayers
from megatrain_tiered.model.stages import LayerCall, StagedModel, Weights
from megatrain_tiered.model.units import group_parameters

logger = logging.getLogger(__name__)

TESTED = frozenset({
    "cohere", "deepseek_v3", "gemma2", "gemma3", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss", "granite", "llama",
    "mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text", "qwen3_moe", "qwen3_next",
})  # fmt: skip
"""The test suite compares these with transformers, so they need no probe."""
RECURRENT = frozenset({"qwen3_5", "qwen3_5_text", "qwen3_next"})
"""Those among them with linear attention, whose state runs on from one packed document into the next."""

_TOLERANCE = 1e-4  # rounding in fp32 stays under 1e-5
_MOST_PARAMETERS = 200_000_000
_VOCABULARY, _LENGTHS = 128, (24, 17)
_SLICE_TOKENS = 11  # a prime, which no other size in a model is likely to equal
_SMALL = {  # by the name of a config's entry
    r"intermediate_size|ffn_dim|ffn_hidden_size|n_inner|^d_ff$": 32,
    r"^vocab_size": _VOCABULARY,
    r"^(sliding_window|window_size|attention_chunk_size)$": 8,
    r"^(pad|bos|eos)_token_id$": 0,
    r"dropout|pdrop|jitter": 0,
}


class Verdict(NamedTuple):
    attention: str  # with which the model trains correctly stage by stage
    isolates: bool  # packed documents cannot see each other
    transformers: str  # the version for which this holds


def examine(config: Any, *, remote_code: bool) -> Verdict:
    """Raises ModelError if the model cannot be trained."""
    if config.model_type in TESTED and not remote_code:
        return Verdict(STREAMED, config.model_type not in RECURRENT, transformers.__version__)
    attention = _choose_attention(config, remote_code)
    return Verdict(attention, _isolates(config, attention, remote_code), transformers.__version__)


def _choose_attention(config: Any, trust_remote_code: bool) -> str:
    with _trial(config, "is not supported: it cannot be checked, since no shrunken copy of it could be run"):
        small, reference = _reference(config, trust_remote_code)
        input_ids = torch.randint(1, _VOCABULARY, (len(_LENGTHS), max(_LENGTHS)))
        real = torch.arange(max(_LENGTHS)) < torch.tensor(_LENGTHS)[:, None]
        labels = input_ids.masked_fill(~real, -100)
        loss = reference(input_ids=input_ids, attention_mask=real.long(), labels=labels, use_cache=False).loss
        loss.backward()

    def compare(attention: str) -> None:
        with _trial(config, "is not supported: it does not run one layer at a time"):
            staged, weights = _staged_copy(small, reference, attention, trust_remote_code)
            found = _staged_loss(staged, RouterLoss.of(staged, small), weights, input_ids, real)
            found.backward()
        named = list(reference.named_parameters())
        expected = _flat([parameter.grad for _, parameter in named], named)
        gradient = _flat([weights[name].grad if name in weights else None for name, _ in named], named)
        for what, error in (("loss", _error(found, loss)), ("gradient", _error(gradient, expected))):
            if not error <= _TOLERANCE:
                raise ModelError(
                    f"A {config.model_type} model is not supported: run one layer at a time, a shrunken copy's {what} "
                    f"differs from plain autograd's by {error:.1e}."
                )

    try:
        compare(STREAMED)
    except ModelError:
        compare(EAGER)
        logger.warning(
            "%s trains with its own eager attention, whose memory grows with the square of --max-length.",
            config.model_type,
        )
        return EAGER
    return STREAMED


@torch.no_grad()
def _isolates(config: Any, attention: str, trust_remote_code: bool) -> bool:
    """Whether packed documents give the logits that they give alone."""
    try:
        with _trial(config, "does not run on packed documents"):
            staged, weights = _staged_copy(*_reference(config, trust_remote_code), attention, trust_remote_code)
            input_ids = torch.randint(1, _VOCABULARY, (1, sum(_LENGTHS)))
            packed = _logits(staged, weights, input_ids, Documents.of(_LENGTHS, staged.device))
            alone = torch.cat([_logits(staged, weights, part) for part in input_ids.split(list(_LENGTHS), dim=1)])
    except ModelError:
        return False
    return _error(packed, alone) <= _TOLERANCE


def can_slice(config: Any, attention: str, remote_code: bool) -> bool:
    """Whether the layers give the same results in slices of tokens, so that they mix tokens only through `attend`."""
    if attention != STREAMED:
        return False
    if config.model_type in TESTED and not remote_code:
        return config.model_type not in RECURRENT
    try:
        with _trial(config, "does not run in slices"):
            staged, weights = _staged_copy(*_reference(config, remote_code), attention, remote_code)
            sliced = SlicedLayers(staged, slice_tokens=_SLICE_TOKENS)
            with torch.no_grad():
                hidden, calls = staged.embed(weights, torch.randint(1, _VOCABULARY, (2, max(_LENGTHS))))
            return all(_same_in_slices(staged, sliced, weights, hidden, *each) for each in enumerate(calls))
    except ModelError:
        return False


class _PositionsCounted(TorchFunctionMode):
    """Notices a layer that numbers its tokens from 0. The effect may only begin far beyond the probe's length."""

    noticed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.noticed |= func is torch.arange and len(result) == _SLICE_TOKENS
        return result


@torch.enable_grad()
def _same_in_slices(
    staged: StagedModel, sliced: SlicedLayers, weights: Weights, hidden: torch.Tensor, index: int, call: LayerCall
) -> bool:
    named = [(name, weights[name]) for name in staged.layer_names(index)]
    leaf, gradient, output = hidden.clone().requires_grad_(), torch.randn_like(hidden), torch.empty_like(hidden)
    whole = staged.layer(index, weights, leaf, call)
    to_input, *to_weights = torch.autograd.grad(whole, [leaf, *dict(named).values()], gradient, allow_unused=True)
    with _PositionsCounted() as positions:
        sliced.forward(index, weights, hidden, call, output, None, seed=lambda number: None)
    sliced.backward(index, weights, hidden, call, gradient, None, seed=lambda number: None)
    found = _flat([weight.grad for _, weight in named], named)
    pairs = (output, whole), (gradient, to_input), (found, _flat(list(to_weights), named))
    return not positions.noticed and all(_error(*pair) <= _TOLERANCE for pair in pairs)


def shrink(config: Any) -> Any:
    """A config with the same kinds of layers, and heads of the same width, but little else of its size."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    entries, depth = text.to_dict(), text.num_hidden_layers
    per_layer = {key: value for key, value in entries.items() if isinstance(value, list) and len(value) == depth}
    first_of_each = [value.index(kind) for value in per_layer.values() for kind in value]
    kept = min(depth, max(3, *first_of_each, entries.get("first_k_dense_replace") or 0) + 1)
    changes = {"num_hidden_layers": kept} | {key: value[:kept] for key, value in per_layer.items()}
    heads = getattr(text, "num_attention_heads", None)
    if heads and heads > 4:
        width = text.hidden_size // heads if text.hidden_size % heads == 0 else 32  # then head_dim is its own entry
        changes |= {"num_attention_heads": 4, "hidden_size": 4 * width}
        for key in ("num_key_value_heads", "num_kv_heads"):
            if entries.get(key):
                changes[key] = 4 if entries[key] == heads else min(2, entries[key])
        if entries.get("word_embed_proj_dim") == text.hidden_size:
            changes["word_embed_proj_dim"] = changes["hidden_size"]
    for pattern, small in _SMALL.items():
        numbers = {key: value for key, value in entries.items() if type(value) in (int, float) and value > small}
        changes |= {key: type(value)(small) for key, value in numbers.items() if re.search(pattern, key)}
    for key, value in changes.items():
        setattr(text, key, value)
    for key in ("num_hidden_layers", "depth"):
        if hasattr(getattr(config, "vision_config", None), key):
            setattr(config.vision_config, key, 1)
    return config


@contextmanager
def _trial(config: Any, verdict: str) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            yield
        except MegatrainError:
            raise
        except Exception as error:  # the model's own code, which can fail in any way
            raise ModelError(f"A {config.model_type} model {verdict} ({first_line(error)}).") from error


def _reference(config: Any, trust_remote_code: bool) -> tuple[Any, Any]:
    small = shrink(config)
    options = {"dtype": torch.float32, "attn_implementation": EAGER, "trust_remote_code": trust_remote_code}
    with torch.device("meta"):
        size = auto_class(small).from_config(copy.deepcopy(small), **options).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    model = auto_class(small).from_config(copy.deepcopy(small), **options).train()
    with torch.no_grad():
        for parameter in model.parameters():  # zeros and ones would hide mistakes
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return small, model


def _staged_copy(config: Any, reference: Any, attention: str, trust_remote_code: bool) -> tuple[StagedModel, Weights]:
    skeleton = build_skeleton(config, torch.float32, attention=attention, trust_remote_code=trust_remote_code)
    state = reference.state_dict()
    for name, _ in list(skeleton.named_buffers()):
        if name in state:
            set_buffer(skeleton, name, state[name])
    staged = StagedModel(skeleton, torch.device("cpu"))
    skeleton.train()
    weights: dict[str, torch.Tensor] = {}
    for tensors in group_parameters(staged).values():
        for tensor in tensors:
            weights |= dict.fromkeys((tensor.name, *tensor.aliases), state[tensor.name].clone().requires_grad_())
    return staged, weights


def _logits(
    staged: StagedModel, weights: Weights, input_ids: torch.Tensor, documents: Documents | None = None
) -> torch.Tensor:
    """Each stage gets only its own weights, and gradient flows only through the hidden state, as in training."""

    def only(names: list[str]) -> Weights:
        return {name: weights[name] for name in names}

    with torch.no_grad():
        _, calls = staged.embed(only(staged.embedding_names), input_ids, documents)
    hidden, _ = staged.embed(only(staged.embedding_names), input_ids, documents)
    for index, call in enumerate(calls):
        hidden = staged.layer(index, only(staged.layer_names(index)), hidden, call)
    return staged.logits(only(staged.head_names), hidden.flatten(0, 1))


def _staged_loss(
    staged: StagedModel, router: RouterLoss | None, weights: Weights, input_ids: torch.Tensor, real: torch.Tensor
) -> torch.Tensor:
    if router:
        with torch.no_grad():
            _logits(staged, weights, input_ids)
        router.count(real.flatten().float())
    logits = _logits(staged, weights, input_ids).unflatten(0, input_ids.shape)
    loss = cross_entropy(logits[:, :-1][real[:, 1:]], input_ids[:, 1:][real[:, 1:]])
    return loss + sum(router.terms(real.flatten().float()) if router else [])


def _flat(gradients: list[torch.Tensor | None], named: list[tuple[str, torch.Tensor]]) -> torch.Tensor:
    pairs = zip(gradients, named, strict=True)
    return torch.cat([(torch.zeros_like(like) if each is None else each).flatten() for each, (_, like) in pairs])


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found - expected).norm() / expected.norm()).item()
