"""The memory that one operation needs while it runs, measured on the model's own code with a few tokens."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from megatrain_tiered.model.attention import BLOCK_SCORES
from megatrain_tiered.model.stages import StagedModel, Weights
from megatrain_tiered.model.units import UnitPlan
from megatrain_tiered.store.backends import aligned_buffer

_TRIAL_TOKENS = 32
_BACKWARD_FACTOR = 1.5  # backward's temporaries, on top of what the recompute saved for it
_LOGIT_COPIES = 5  # in fp32: logits, their softcap, log-probabilities, and two gradients
_SCORE_COPIES = 6
_INDEX_BYTES = 64  # for each token: ids, labels, targets and masks, on the host and on the device


class _Growth(NamedTuple):
    per_token: float
    per_pair: float  # for each pair of tokens in a sequence

    @classmethod
    def fit(cls, tokens: int, single: int, double: int) -> "_Growth":
        """From the bytes for one sequence of `tokens`, and for one of twice as many."""
        return cls(double / (2 * tokens), max(0, double - 2 * single) / (2 * tokens**2))

    def at(self, tokens: int, length: int) -> float:
        return tokens * (self.per_token + self.per_pair * length)


@dataclass(frozen=True)
class Footprint:
    saved: tuple[_Growth, ...]  # what each kind of layer keeps for backward
    arguments: _Growth  # masks and position embeddings, which last for the step
    layer_tensor_bytes: int
    outer_tensor_bytes: int
    hidden_bytes: int
    vocabulary: int
    heads_in_blocks: int  # 0 if a fused kernel does all the attention
    block_scores: int

    def working_bytes(self, *, micro_tokens: int, step_tokens: int, length: int, slice_tokens: int) -> int:
        scores = min(self.block_scores, self.heads_in_blocks * micro_tokens * length)
        saved = max(growth.at(micro_tokens, length) for growth in self.saved)
        layer = _BACKWARD_FACTOR * saved + 2 * self.layer_tensor_bytes + _SCORE_COPIES * 4 * scores
        head = _LOGIT_COPIES * 4 * min(slice_tokens, micro_tokens) * self.vocabulary + 2 * self.outer_tensor_bytes
        lasting = self.arguments.at(step_tokens, length) + _INDEX_BYTES * step_tokens
        return math.ceil(max(layer, head) + 3 * micro_tokens * self.hidden_bytes + lasting)


def measure_footprint(staged: StagedModel, plans: Sequence[UnitPlan], dtype: torch.dtype, length: int) -> Footprint:
    tokens = max(1, min(_TRIAL_TOKENS, length // 2))
    # On the CPU these pages are only ever read, so they take no memory.
    nbytes = 4 * max(tensor.padded_stop - tensor.offset for plan in plans for tensor in plan.unit.tensors)
    on_cpu = staged.device.type == "cpu"
    zeros = torch.from_numpy(aligned_buffer(nbytes)) if on_cpu else torch.zeros(nbytes // 4, device=staged.device)

    def weights(plan: UnitPlan) -> Weights:
        return {
            name: zeros.view(kind)[: tensor.elements].view(tensor.shape).detach().requires_grad_()
            for tensor in plan.unit.tensors
            for kind in [torch.float32 if tensor in plan.exact else dtype]
            for name in (tensor.name, *tensor.aliases)
        }

    def distinct_bytes(tensors: Iterable[object]) -> int:
        storages = [each.untyped_storage() for each in tensors if isinstance(each, torch.Tensor)]
        return sum(
            {each.data_ptr(): each.nbytes() for each in storages if each.data_ptr() != zeros.data_ptr()}.values()
        )

    layers = plans[1:-1]
    kinds = {tuple(tensor.shape for tensor in plan.unit.tensors): index for index, plan in enumerate(layers)}
    saved: dict[int, list[int]] = {index: [] for index in kinds.values()}
    arguments = []
    staged.model.train()
    for count in (tokens, 2 * tokens):
        with torch.no_grad():
            input_ids = torch.zeros(1, count, dtype=torch.long, device=staged.device)
            hidden, calls = staged.embed(weights(plans[0]), input_ids)
        arguments.append(distinct_bytes(tree_leaves(calls)))
        for index, sizes in saved.items():
            kept: list[torch.Tensor] = []
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(kept.append, lambda nothing: nothing):
                staged.layer(index, weights(layers[index]), hidden.detach().requires_grad_(), calls[index])
            sizes.append(distinct_bytes(kept))
            kept.clear()  # the graph refers to this list, and these tensors to the graph

    def largest(group: Sequence[UnitPlan]) -> int:
        return dtype.itemsize * max(tensor.elements for plan in group for tensor in plan.unit.tensors)

    config = staged.model.config.get_text_config()
    special = (getattr(config, "sliding_window", None) or length) < length
    special |= bool(getattr(config, "attn_logit_softcapping", None)) or any("sink" in n for n in staged.layer_names(0))
    return Footprint(
        saved=tuple(_Growth.fit(tokens, *sizes) for sizes in saved.values()),
        arguments=_Growth.fit(tokens, *arguments),
        layer_tensor_bytes=largest(layers),
        outer_tensor_bytes=largest([plans[0], plans[-1]]),
        hidden_bytes=staged.width * dtype.itemsize,
        vocabulary=config.vocab_size,
        heads_in_blocks=config.num_attention_heads if special else 0,
        block_scores=BLOCK_SCORES[staged.device.type],
    )
