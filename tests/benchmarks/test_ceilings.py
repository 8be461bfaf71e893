"""What is timed alone does the work that the floor takes it for. Operations are counted in place of seconds."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed import ceilings
from benchmarks.speed.workloads import WORKLOADS


@pytest.fixture(autouse=True)
def counting(monkeypatch, device):
    def products(work, device, seconds):
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # it cannot count grouped heads
            work()
        counts = counter.get_flop_counts()["Global"]
        return counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)

    monkeypatch.setattr(ceilings, "_seconds_each", products)
    monkeypatch.setattr(ceilings, "choose_device", lambda name: torch.device(device))


def test_a_layer_alone_is_recomputed_once():
    trial = WORKLOADS["32k"].tiny().trial()
    parameters = trial.model.layer_parameters
    assert ceilings.layer_alone(trial, False, 0)["token_seconds"] == (2 * parameters, 6 * parameters)


@pytest.mark.parametrize(("in_blocks", "least"), [((9, 9), (2, 6)), ((1, 9), (1, 6))])
def test_a_long_sequence_recomputes_its_products_but_not_its_attention(monkeypatch, in_blocks, least):
    """A query and a key take 2 in forward and 6 in backward, unless a block is faster."""
    trial, real = WORKLOADS["512k"].tiny().trial(), ceilings._attention_seconds

    def attention(model, length, device):
        real(model, length, device)
        return length**2, 3 * length**2

    monkeypatch.setattr(ceilings, "_attention_seconds", attention)
    monkeypatch.setattr(ceilings, "_pair_seconds", lambda *arguments: in_blocks)
    monkeypatch.setattr(ceilings, "_LONGEST_ATTENTION", trial.length // 2)
    parameters, (forward, backward) = trial.model.layer_parameters, (each * trial.length / 2 for each in least)
    found = ceilings.layer_alone(trial, False, 0)
    assert found["token_seconds"] == (2 * parameters + forward, 6 * parameters + backward)


def test_the_time_of_a_block_is_shared_among_its_queries_and_keys(monkeypatch, device):
    def pairs(work, device, seconds):
        work()
        query, key, _ = work.args[:3] if len(work.args) == 3 else work.args[1:4]
        return query.shape[2] * key.shape[2]

    monkeypatch.setattr(ceilings, "_seconds_each", pairs)
    assert ceilings._pair_seconds(WORKLOADS["512k"].tiny().model, 32, torch.device(device), 0) == (1, 1)
