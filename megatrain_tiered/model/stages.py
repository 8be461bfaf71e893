"""A transformers model run one stage at a time, on weights that are handed in, with no code for any architecture.

The `forward` of every decoder layer is replaced by a stand-in, and the model's own code does the rest:

- The embedding stage runs the model until the last layer is called. The stand-ins record the first hidden state and
  each layer's other arguments, which are treated as opaque.
- A layer stage calls the layer's real `forward` with those arguments.
- The head stage runs the model again, and the stand-ins return the last hidden state. So the final norm, a softcap or a
  scale on the logits all come from the model.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from megatrain_tiered.errors import ModelError
from megatrain_tiered.model.handover import Handover
from megatrain_tiered.model.linear import reroute
from megatrain_tiered.model.packed_attention import Documents
from megatrain_tiered.model.skeleton import find_layers

Weights = Mapping[str, torch.Tensor]


class LayerCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    handover: Handover | None = None  # if the layers return a pair


LayerRunner = Callable[[torch.nn.Module, torch.Tensor, LayerCall], Any]


def run_layer(layer: torch.nn.Module, hidden: torch.Tensor, call: LayerCall) -> Any:
    return type(layer).forward(layer, hidden, *call.args, **call.kwargs)


class _LastLayerReached(Exception):
    pass


class _HiddenStateChanged(ModelError):
    pass


class StagedModel:
    """Runs a model one stage at a time. It takes over `model`, a skeleton whose buffers are on `device`."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        reroute(model)
        self.layers_name, self.layers = find_layers(model)
        self.parameters: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
        self._owners = {name: self._owner(name) for name in self.parameters}
        self.derived: dict[str, Callable[[Weights], torch.Tensor]] = {}  # parameters that a call makes from its weights
        self._outer = [name for name in self.parameters if not name.startswith(f"{self.layers_name}.")]
        self._on_layer: Callable[[torch.Tensor, LayerCall], torch.Tensor] = lambda hidden, call: hidden
        self._returned_values = 0  # in the tuple that a layer returns; 0 if it returns the hidden state itself
        self._handover: Handover | None = None
        for layer in self.layers:
            layer.forward = self._stand_in
        # The head stage runs the embedding's code too, and throws the result away. NaN makes any other use obvious.
        for name in self._outer:
            self._set(name, self._placeholder(self.parameters[name]))
        self.embedding_names, self.head_names, self.width = self._trace()
        self.remakes_calls = self._calls_follow_from_tokens()

    @property
    def hands_over(self) -> bool:
        """Whether the model takes a pair from each layer, and gives its second value to the next."""
        return self._returned_values == 2

    def layer_names(self, index: int) -> list[str]:
        return [f"{self.layers_name}.{index}.{name}" for name, _ in self.layers[index].named_parameters()]

    def module_of(self, name: str) -> torch.nn.Module:
        return self._owners[name][0]

    def add_parameter(self, name: str, like: torch.Tensor) -> None:
        """Give one of the model's modules a further parameter, whose values will be handed in like the others."""
        module, leaf = self._owners[name] = self._owner(name)
        slots: dict[str, Any] = module._parameters
        slots[leaf] = like if name.startswith(f"{self.layers_name}.") else self._placeholder(like)

    def embed(
        self, weights: Weights, input_ids: torch.Tensor, documents: Documents | None = None
    ) -> tuple[torch.Tensor, list[LayerCall]]:
        first: list[torch.Tensor] = []
        calls: list[LayerCall] = []

        def record(hidden: torch.Tensor, call: LayerCall) -> torch.Tensor:
            if first and hidden is not first[0]:
                raise _HiddenStateChanged(self._unsupported("it changes the hidden state between layers"))
            first.append(hidden)
            calls.append(call)
            if len(calls) == len(self.layers):
                raise _LastLayerReached
            return hidden

        packing: dict[str, Any] = {}
        if documents:
            places = torch.arange(input_ids.shape[1], device=self.device)
            starts = documents.offsets[torch.bucketize(places, documents.offsets, right=True) - 1]
            packing = {"position_ids": (places - starts)[None], "documents": documents}
        self._on_layer, self._handover = record, Handover() if self.hands_over else None
        with self._bound(weights), suppress(_LastLayerReached):
            self.model(input_ids=input_ids, use_cache=False, **packing)
        self._on_layer, self._handover = lambda hidden, call: hidden, None
        if len(calls) < len(self.layers):
            raise self._unsupported("it does not run each of its layers once")
        return first[0], calls

    @torch.no_grad()
    def calls(self, input_ids: torch.Tensor, documents: Documents | None = None) -> list[LayerCall]:
        """Make the calls of `embed` again, without its weights. They are the same only if `remakes_calls`."""
        return self.embed({}, input_ids, documents)[1]

    def layer(
        self, index: int, weights: Weights, hidden: torch.Tensor, call: LayerCall, run: LayerRunner = run_layer
    ) -> torch.Tensor:
        if handover := call.handover:
            args = tuple(handover.resolve(index, each) for each in call.args)
            call = LayerCall(args, {key: handover.resolve(index, each) for key, each in call.kwargs.items()})
        with self._bound(weights):
            output = run(self.layers[index], hidden, call)
        if isinstance(output, torch.Tensor):
            self._returned_values = 0
        else:
            self._returned_values = self._returned_values or 1
            if handover:
                if not (output[1] is None or (torch.is_tensor(output[1]) and not output[1].is_floating_point())):
                    raise self._unsupported("its layers pass each other more than the hidden state")
                handover.note(index, output[1])
            output = output[0]
        if output.shape != hidden.shape:
            raise self._unsupported("its layers change the shape of the hidden state")
        if output.dtype != hidden.dtype:
            raise self._unsupported("its layers change the dtype of the hidden state. Try --compute-dtype fp32")
        return output

    def logits(self, weights: Weights, hidden: torch.Tensor) -> torch.Tensor:
        """Map (tokens, width) to (tokens, vocabulary). Each token is a sequence, so no limit on length applies."""
        sequences = hidden[:, None]
        self._on_layer = lambda hidden, call: sequences
        embedded = hidden.new_zeros(len(hidden), 1, self.model.get_input_embeddings().weight.shape[1])
        with self._bound(weights):
            logits = self.model(inputs_embeds=embedded, use_cache=False).logits
        self._on_layer = lambda hidden, call: hidden
        return logits.squeeze(1)

    def _stand_in(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop("hidden_states")
        output = self._on_layer(hidden, LayerCall(args[1:], kwargs, self._handover))
        return (output, self._handover)[: self._returned_values] if self._returned_values else output

    def _trace(self) -> tuple[list[str], list[str], int]:
        """Follow autograd from one token, to see which parameters come before the layers and which after them."""
        leaves = {name: self._placeholder(self.parameters[name]) for name in self._outer}
        projection = self.model.get_output_embeddings()
        for name in self._outer:
            if self.module_of(name) is projection:
                leaves[name] = leaves[name][:1]  # a product with all of it would make it real
            leaves[name].requires_grad_()
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        with torch.enable_grad():
            self.model.eval()
            for self._returned_values in range(3):
                try:
                    hidden, calls = self.embed(leaves, token)
                    break
                except _HiddenStateChanged:
                    if self.hands_over:
                        raise
                except ValueError as error:
                    if "values to unpack" not in str(error) or self.hands_over:
                        raise
            if hidden.ndim != 3:
                raise self._unsupported("its hidden state is not one vector for each token")
            before = _reached(hidden, leaves)
            others = (each for each in tree_leaves(calls) if isinstance(each, torch.Tensor))
            if aside := next((name for each in others for name in _reached(each, leaves) if name not in before), None):
                raise self._unsupported(f"its layers get more than the hidden state from trained weights ({aside})")
            logits = self.logits(leaves, hidden.detach()[0])
        return before, _reached(logits, leaves), hidden.shape[-1]

    def _calls_follow_from_tokens(self) -> bool:
        """Whether the layers' arguments owe nothing to weights, to earlier layers, or to earlier micro-batches."""
        if self.hands_over or any("dynamic" in str(getattr(each, "rope_type", "")) for each in self.model.modules()):
            return False
        leaves = tree_leaves(self.calls(torch.zeros(1, 2, dtype=torch.long, device=self.device)))
        return not any(each.isnan().any() for each in leaves if isinstance(each, torch.Tensor))

    def _unsupported(self, reason: str) -> ModelError:
        return ModelError(f"A {self.model.config.model_type} model is not supported: {reason}.")

    def _placeholder(self, like: torch.Tensor) -> torch.Tensor:
        return torch.full((), float("nan"), dtype=like.dtype, device=self.device).expand(like.shape).detach()

    def _owner(self, name: str) -> tuple[torch.nn.Module, str]:
        path, _, leaf = name.rpartition(".")
        return self.model.get_submodule(path), leaf

    def _set(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        module, leaf = self._owners[name]
        slots: dict[str, Any] = module._parameters
        previous, slots[leaf] = slots[leaf], tensor
        return previous

    @contextmanager
    def _bound(self, weights: Weights) -> Iterator[None]:
        if self.derived:
            weights = {**weights, **{name: make(weights) for name, make in self.derived.items() if name in weights}}
        previous = [(name, self._set(name, tensor)) for name, tensor in weights.items()]
        try:
            yield
        finally:
            for name, tensor in reversed(previous):
                self._set(name, tensor)


def _reached(output: torch.Tensor, leaves: Weights) -> list[str]:
    found, seen, stack = set(), set(), [output.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found.add(id(getattr(node, "variable", None)))
            stack += [parent for parent, _ in node.next_functions]
    return [name for name, leaf in leaves.items() if id(leaf) in found]
