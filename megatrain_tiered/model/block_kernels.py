"""Attention between one block of queries and one of keys, all of (batch, heads, tokens, width).

A causal block is square. Forward returns the output and each query's log-sum-exp. Backward takes both as they are over
all the keys that the queries see, and returns this block's part of the gradients of query, key and value.
"""

from dataclasses import dataclass

import torch

from megatrain_tiered.model.attention import Scoring, repeat_heads

_aten = torch.ops.aten


@dataclass(frozen=True)
class FusedKernel:
    """The flash kernels behind `scaled_dot_product_attention`, which itself keeps the log-sum-exp back."""

    scale: float
    causal: bool

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
        on_cpu = query.is_cpu
        kernel = (
            _aten._scaled_dot_product_flash_attention_for_cpu if on_cpu else _aten._scaled_dot_product_flash_attention
        )
        return kernel(query, key, value, 0.0, self.causal, scale=self.scale)[:2]

    def backward(
        self,
        gradient: torch.Tensor,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        output: torch.Tensor,
        log_sum: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        tensors = (gradient, query, key, value, output, log_sum.contiguous())  # CUDA ignores that one's strides
        if query.is_cpu:
            return _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *tensors, 0.0, self.causal, scale=self.scale
            )
        no_dropout = query.new_empty(2, dtype=torch.uint64)  # the generator's state, which is not read
        return _aten._scaled_dot_product_flash_attention_backward(
            *tensors,
            None,
            None,
            query.shape[2],
            key.shape[2],
            0.0,
            self.causal,
            no_dropout,
            no_dropout[0],
            scale=self.scale,
        )


@dataclass(frozen=True)
class GeneralKernel:
    """Holds the block's scores. Its dropout depends on `seed` alone, and leaves the default generator as it is."""

    scoring: Scoring
    causal: bool
    seed: int

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
        scores = self._scores(query, key)
        log_sum = scores.logsumexp(dim=-1)
        return self._mix(scores.sub_(log_sum[..., None]).exp_(), value), log_sum

    @torch.enable_grad()
    def backward(
        self,
        gradient: torch.Tensor,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        output: torch.Tensor,
        log_sum: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        query, key, value = (each.detach().requires_grad_() for each in (query, key, value))
        shares = (self._scores(query, key) - log_sum[..., None]).exp()
        return torch.autograd.grad(
            [self._mix(shares, value), shares.sum(dim=-1)],
            [query, key, value],
            [gradient, gradient_of_total(gradient, output)],
        )

    def _scores(self, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        scores = (query @ repeat_heads(key, query.shape[1]).mT).float() * self.scoring.scale
        if self.scoring.softcap:
            scores = torch.tanh(scores / self.scoring.softcap) * self.scoring.softcap
        if self.causal:
            scores.masked_fill_(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), float("-inf"))
        return scores

    def _mix(self, shares: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        if self.scoring.dropout:
            kept, generator = 1 - self.scoring.dropout, torch.Generator(shares.device).manual_seed(self.seed)
            shares = shares * shares.new_empty(shares.shape).bernoulli_(kept, generator=generator).div_(kept or 1)
        return shares.to(value.dtype) @ repeat_heads(value, shares.shape[1])


def gradient_of_total(gradient: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """With respect to the sum of a query's shares, which is 1 and by which the softmax divides its output."""
    return -(gradient.detach().float() * output.detach()).sum(dim=-1)
