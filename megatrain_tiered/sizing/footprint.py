"""The memory that one operation needs while it runs, measured on the model's own code with a few tokens."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import torch

from megatrain_tiered.common.quantities import round_up
from megatrain_tiered.engine.compute import KEPT_CALL_TOKENS
from megatrain_tiered.model.attention import BLOCK_SCORES
from megatrain_tiered.model.experts import is_grouped, visited_share
from megatrain_tiered.model.kernel_choice import WIDE_SLICES, flash_takes
from megatrain_tiered.model.layer_shapes import AttentionShape
from megatrain_tiered.model.linear import Embedding, Linear
from megatrain_tiered.model.skeleton import entry_of
from megatrain_tiered.model.stages import StagedModel
from megatrain_tiered.model.units import UnitPlan
from megatrain_tiered.sizing.layer_trial import LayerTrial
from megatrain_tiered.store.widening import fuses, temporary_bytes

_TRIAL_TOKENS, _FEWEST_TOKENS = 32, 2  # one token alone may take a model's code for generating
# By whether the kernels are compiled:
_BACKWARD_SHARE = {False: 0.5, True: 0.3}  # backward's temporaries, against what forward saved for it
_LOGIT_BYTES = {False: 18, True: 7}  # for each, with log-probabilities, gradients and the gaps between them
_SOFTCAP_BYTES = 4
_SCORE_COPIES = 6
_MERGE_COPIES = 4  # in fp32: of a slice's queries or outputs, while its blocks are added up
_MERGED_COPIES = 3  # the sum, its gradient, and the adapter's part of either
_PADDING_TOKENS = 64  # linear attention pads each row to a multiple of this
_HELD_FACTOR = 1.02  # tensors that last leave gaps between those that do not
_INDEX_BYTES = {"cpu": 64, "cuda": 32}  # for each token: ids, targets and masks, and on the CPU the rows too


class _Growth(NamedTuple):
    per_token: float
    per_pair: float  # for each pair of tokens in a sequence

    @classmethod
    def fit(cls, tokens: int, single: int, double: int) -> "_Growth":
        """Fit the growth to the bytes for one sequence of `tokens`, and for one of twice as many."""
        return cls(double / (2 * tokens), max(0, double - 2 * single) / (2 * tokens**2))

    def at(self, tokens: int, length: int) -> float:
        return tokens * (self.per_token + self.per_pair * length)


class Needs(NamedTuple):
    """The most bytes in use at once."""

    recomputing: int  # if no layer is held
    beside_held: int  # apart from the held layers

    def plus(self, nbytes: int) -> "Needs":
        return Needs(self.recomputing + nbytes, self.beside_held + nbytes)


@dataclass(frozen=True)
class Footprint:
    saved: dict[bool, list[_Growth]]  # what each kind of layer keeps for backward, by whether it is compiled
    row_bytes: int  # what a layer keeps for each row however short, because it pads rows or has a state for each
    arguments: _Growth  # masks and position embeddings
    remakes_arguments: bool  # whether a visit can make its own, so that they need not last for the step
    index_bytes: int
    layer_gradient_bytes: dict[bool, int]  # of weights, that exist on their own at once; by the same
    outer_tensor_bytes: int
    merged_bytes: int  # of a stage's weights that are added to their adapters for each call
    widening_bytes: int  # of temporaries, to decode a quantised tensor
    fuses_widening: bool  # whether a compiled run needs none of those
    logit_bytes: dict[bool, int]
    hidden_bytes: int
    vocabulary: int
    expert_share: float  # of a layer's experts, that each token visits
    heads_in_blocks: int  # 0 if a fused kernel does all the attention
    block_scores: int
    needless: frozenset[str]  # the weights whose product backward does not need

    def working(
        self,
        compiled: bool,
        *,
        micro_tokens: int,
        micro_rows: int,
        layer_tokens: int,
        step_tokens: int,
        length: int,
        loss_tokens: int,
        window: bool,
        in_pieces: bool,
    ) -> Needs:
        """Estimate an operation's memory.

        A layer sees `layer_tokens` of a micro-batch at once, and the head `loss_tokens`.
        """
        scores = min(self.block_scores, self.heads_in_blocks * layer_tokens * length)
        whole = compiled and layer_tokens >= micro_tokens  # slices are not compiled
        saved = self._saved_bytes(whole, layer_tokens, min(length, layer_tokens)) + micro_rows * self.row_bytes
        temporaries, gradient = _BACKWARD_SHARE[whole] * saved, self.layer_gradient_bytes[whole]
        # Eager code has freed much of what it saved by the time that it makes a large gradient.
        backward = temporaries + gradient if whole and self.expert_share < 1 else max(temporaries, gradient)
        backward += _SCORE_COPIES * 4 * scores + _MERGED_COPIES * self.merged_bytes
        logits = min(loss_tokens, micro_tokens) * self.vocabulary
        head = self.logit_bytes[compiled] * logits + 2 * self.outer_tensor_bytes
        # An operation copies the micro-batch's hidden state. The embedding may do so twice, but needs nothing else.
        hidden, most = micro_tokens * self.hidden_bytes, KEPT_CALL_TOKENS + micro_tokens
        lasting = self.arguments.at(
            min(most, step_tokens) if window and self.remakes_arguments else step_tokens, length
        )
        widening = 0 if compiled and self.fuses_widening else self.widening_bytes
        needs = (max(each + in_pieces * widening, head, hidden, widening) for each in (saved + backward, backward))
        return Needs(*map(math.ceil, needs)).plus(
            math.ceil(hidden + 2 * layer_tokens * self.hidden_bytes + lasting + self.index_bytes * step_tokens)
        )

    def block_bytes(self, shapes: Sequence[AttentionShape], tokens: int, *, on_gpu: bool) -> int:
        """Estimate the further memory that attention needs for a slice of `tokens`."""
        wide = 2 * WIDE_SLICES * 2 * on_gpu  # bytes of a wide block's keys and values, if the kernel needs them copied
        merging = max(
            tokens * each.key_width * (_MERGE_COPIES * 4 * each.heads + wide * each.key_heads) for each in shapes
        )
        heads = max((each.heads for each in shapes if not each.fused(on_gpu=on_gpu)), default=0)
        return merging + _SCORE_COPIES * 4 * min(self.block_scores, heads * tokens**2)

    def held_bytes(self, compiled: bool, step_tokens: int, rows: int, length: int, measured_per_token: float) -> int:
        """Estimate what a layer keeps until backward if it is not to be recomputed."""
        padded = min(step_tokens + rows * _PADDING_TOKENS, rows * round_up(length, _PADDING_TOKENS))
        estimate = self._saved_bytes(compiled, padded if self.row_bytes else step_tokens, length)
        estimate += 2 * step_tokens * self.hidden_bytes
        estimate += rows * self.merged_bytes
        return math.ceil(_HELD_FACTOR * max(estimate, measured_per_token * step_tokens))

    def _saved_bytes(self, compiled: bool, tokens: int, length: int) -> float:
        return max(growth.at(tokens, length) for growth in self.saved[compiled])


def measure_footprint(
    staged: StagedModel, plans: Sequence[UnitPlan], dtype: torch.dtype, length: int, device: str
) -> Footprint:
    tokens = max(1, min(_TRIAL_TOKENS, length // 2))
    layers = plans[1:-1]
    kinds = {plan.kind: index for index, plan in enumerate(layers)}
    with closing(LayerTrial(staged, plans, dtype)) as trial:

        def measure(count: int) -> list[int]:
            argument_bytes, saved = trial.embed(count), [*map(trial.saved_bytes, kinds.values())]
            return [argument_bytes + trial.handed_bytes([kinds[plan.kind] for plan in layers]), *saved]

        fewest, double, single = measure(min(_FEWEST_TOKENS, tokens)), measure(2 * tokens), measure(tokens)
        needless = {kind: trial.needless_products(index) for kind, index in kinds.items()}
        if_compiled = [trial.compiled_bytes(index) for index in kinds.values()]
    arguments, *growths = (_Growth.fit(tokens, *sizes) for sizes in zip(single, double, strict=True))

    def gradient_bytes(plan: UnitPlan) -> list[int]:
        """List the sizes of the gradients that exist on their own.

        Those of linear modules do so only in bf16 on the CPU.
        """
        direct = Embedding if device == "cpu" and dtype != torch.float32 else Embedding | Linear
        grouped, others = [0], [0]
        for tensor in filter(plan.trains, plan.tensors):
            if not all(isinstance(staged.module_of(name), direct) for name in (tensor.name, *tensor.aliases)):
                sizes = grouped if is_grouped(staged.module_of(tensor.name)) else others
                sizes.append(dtype.itemsize * tensor.elements)
        return [max(grouped), *others]  # the experts add each to its total before they make the next

    gradients = [gradient_bytes(layers[index]) for index in kinds.values()]
    copies = 2 if device == "cpu" else 1  # there, adding one to its fp32 total makes a copy
    config = staged.model.config.get_text_config()
    softcap_bytes = _SOFTCAP_BYTES * bool(getattr(config, "final_logit_softcapping", None))
    heads = entry_of(config, "num_attention_heads") or 1
    special = (entry_of(config, "sliding_window") or length) < length
    special |= any("sink" in name for name in staged.layer_names(0))
    copies_bytes = 0
    if special or any(map(is_grouped, staged.model.modules())):
        head_width = entry_of(config, "head_dim") or staged.width // heads
        copies_bytes = 3 * heads * head_width * dtype.itemsize  # of queries, keys and values
    if special and device == "cuda" and not getattr(config, "attention_dropout", 0):  # the flash kernel takes both
        special = not flash_takes(head_width, dtype)
    special |= bool(getattr(config, "attn_logit_softcapping", None))
    compiled_growths = [
        eager if nbytes is None else _Growth(nbytes / tokens + copies_bytes, 0)
        for eager, nbytes in zip(growths, if_compiled, strict=True)
    ]
    return Footprint(
        saved={False: growths, True: compiled_growths},
        row_bytes=max(
            (size for size, each in zip(fewest[1:], growths, strict=True) if size > each.at(2 * _FEWEST_TOKENS, 0)),
            default=0,
        ),
        arguments=arguments,
        remakes_arguments=staged.remakes_calls,
        index_bytes=_INDEX_BYTES[device],
        layer_gradient_bytes={False: copies * max(map(max, gradients)), True: max(map(sum, gradients))},
        outer_tensor_bytes=max(gradient_bytes(plans[0]) + gradient_bytes(plans[-1])),
        merged_bytes=max(
            sum(dtype.itemsize * each.elements for each in plan.unit.tensors if each.name in staged.derived)
            for plan in plans
        ),
        widening_bytes=max(temporary_bytes(tensor, device) for plan in plans for tensor in plan.unit.tensors),
        fuses_widening=fuses(device, dtype),
        logit_bytes={compiled: nbytes + softcap_bytes for compiled, nbytes in _LOGIT_BYTES.items()},
        hidden_bytes=staged.width * dtype.itemsize,
        vocabulary=config.vocab_size,
        expert_share=visited_share(config),
        heads_in_blocks=heads if special else 0,
        block_scores=BLOCK_SCORES[device],
        needless=frozenset(
            f"{staged.layers_name}.{index}.{name}.weight"
            for index, plan in enumerate(layers)
            for name in needless[plan.kind]
        ),
    )
