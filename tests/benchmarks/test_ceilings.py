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


def test_a_long_sequence_recomputes_its_products_but_not_its_attention(monkeypatch):
    trial, real = WORKLOADS["512k"].tiny().trial(), ceilings._attention_seconds

    def attention(model, length, device):
        real(model, length, device)
        return length**2, 3 * length**2

    monkeypatch.setattr(ceilings, "_attention_seconds", attention)
    monkeypatch.setattr(ceilings, "_LONGEST_ATTENTION", trial.length // 2)
    parameters, found = trial.model.layer_parameters, ceilings.layer_alone(trial, False, 0)
    assert found["token_seconds"] == (2 * parameters + trial.length, 6 * parameters + 3 * trial.length)
