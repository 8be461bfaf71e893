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

from megatrain_tiered.errors import ModelError
from megatrain_tiered.model.attention import Documents
from megatrain_tiered.model.linear import reroute
from megatrain_tiered.model.skeleton import find_layers

Weights = Mapping[str, torch.Tensor]


class LayerCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


LayerRunner = Callable[[torch.nn.Module, torch.Tensor, LayerCall], Any]


def run_layer(layer: torch.nn.Module, hidden: torch.Tensor, call: LayerCall) -> Any:
    return type(layer).forward(layer, hidden, *call.args, **call.kwargs)


class _LastLayerReached(Exception):
    pass


class _HiddenStateChanged(Exception):
    pass


class StagedModel:
    """Takes over `model`, a skeleton whose buffers are on `device`."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        reroute(model)
        self.layers_name, self.layers = find_layers(model)
        self.parameters: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
        self._owners = {name: self._owner(name) for name in self.parameters}
        self._outer = [name for name in self.parameters if not name.startswith(f"{self.layers_name}.")]
        self._on_layer: Callable[[torch.Tensor, LayerCall], torch.Tensor] = lambda hidden, call: hidden
        self._returns_tuple = False
        for layer in self.layers:
            layer.forward = self._stand_in
        # The head stage runs the embedding's code too, and throws the result away. NaN makes any other use obvious.
        for name in self._outer:
            self._set(name, self._placeholder(self.parameters[name]))
        self.embedding_names, self.head_names, self.width = self._trace()

    def layer_names(self, index: int) -> list[str]:
        return [f"{self.layers_name}.{index}.{name}" for name, _ in self.layers[index].named_parameters()]

    def module_of(self, name: str) -> torch.nn.Module:
        return self._owners[name][0]

    def embed(
        self, weights: Weights, input_ids: torch.Tensor, documents: Documents | None = None
    ) -> tuple[torch.Tensor, list[LayerCall]]:
        first: list[torch.Tensor] = []
        calls: list[LayerCall] = []

        def record(hidden: torch.Tensor, call: LayerCall) -> torch.Tensor:
            if first and hidden is not first[0]:
                raise _HiddenStateChanged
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
        self._on_layer = record
        with self._bound(weights), suppress(_LastLayerReached):
            self.model(input_ids=input_ids, use_cache=False, **packing)
        self._on_layer = lambda hidden, call: hidden
        if len(calls) < len(self.layers):
            raise self._unsupported("it does not run each of its layers once")
        return first[0], calls

    def layer(
        self, index: int, weights: Weights, hidden: torch.Tensor, call: LayerCall, run: LayerRunner = run_layer
    ) -> torch.Tensor:
        with self._bound(weights):
            output = run(self.layers[index], hidden, call)
        self._returns_tuple = not isinstance(output, torch.Tensor)
        output = output[0] if self._returns_tuple else output
        if (output.shape, output.dtype) != (hidden.shape, hidden.dtype):
            raise self._unsupported("its layers change the shape or the dtype of the hidden state")
        return output

    def logits(self, weights: Weights, hidden: torch.Tensor) -> torch.Tensor:
        """From (tokens, width) to (tokens, vocabulary). Each token is a sequence, so no limit on length applies."""
        sequences = hidden[:, None]
        self._on_layer = lambda hidden, call: sequences
        embedded = hidden.new_zeros(len(hidden), 1, self.model.get_input_embeddings().weight.shape[1])
        with self._bound(weights):
            logits = self.model(inputs_embeds=embedded, use_cache=False).logits
        self._on_layer = lambda hidden, call: hidden
        return logits.squeeze(1)

    def _stand_in(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop("hidden_states")
        output = self._on_layer(hidden, LayerCall(args[1:], kwargs))
        return (output,) if self._returns_tuple else output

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
            for returns_tuple in (False, True):
                self._returns_tuple = returns_tuple
                with suppress(_HiddenStateChanged):
                    hidden, _ = self.embed(leaves, token)
                    break
            else:
                raise self._unsupported("it changes the hidden state between layers")
            if hidden.ndim != 3:
                raise self._unsupported("its hidden state is not one vector for each token")
            logits = self.logits(leaves, hidden.detach()[0])
        return _reached(hidden, leaves), _reached(logits, leaves), hidden.shape[-1]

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
