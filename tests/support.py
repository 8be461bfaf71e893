"""Tiny models, random rows, and training in plain PyTorch to compare with."""

import copy
import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import zarr
from click.testing import CliRunner
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import megatrain_tiered as mt
from megatrain_tiered.cli.main import main
from megatrain_tiered.sizing import choices

VOCABULARY = 256
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
COMMAND = [sys.executable, "-m", "megatrain_tiered"]


def tiny_config(model_type="llama", **changes):
    return AutoConfig.for_model(model_type, **(SMALL | changes))


def tiny_model(config=None, dtype=torch.float32, builder=AutoModelForCausalLM, seed=0):
    torch.manual_seed(seed)
    model = builder.from_config(config or tiny_config(), attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():  # zeros and ones would hide mistakes
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model.to(dtype) if dtype != torch.float32 else model


def make_store(folder, model=None, **options):
    """Saves the model in folder/source, and converts it into folder/store."""
    (model or tiny_model()).save_pretrained(folder / "source")
    return mt.convert(folder / "source", folder / "store", **options).path


def random_rows(count, shortest=5, longest=40, seed=0, vocabulary=VOCABULARY):
    random = np.random.default_rng(seed)
    lengths = random.integers(shortest, longest + 1, count)
    return [{"input_ids": random.integers(3, vocabulary, length).tolist()} for length in lengths]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def metrics_of(store):
    return [json.loads(line) for line in (store / "metrics.jsonl").read_text().splitlines()]


def status_of(store):
    return json.loads((store / "status.json").read_text())


def with_spare_gpu_memory(monkeypatch, nbytes):
    """The CPU then has a GPU tier too."""
    monkeypatch.setattr("megatrain_tiered.sizing.choices.spare_gpu_bytes", lambda *_: nbytes)
    monkeypatch.setattr("megatrain_tiered.sizing.choices.further_tier_bytes", lambda *_: 0)


def with_window(monkeypatch):
    """As if no step's hidden states fitted on the device."""
    monkeypatch.setattr(choices, "_fits", lambda workload, resources, plan: bool(plan.scheduler.pane_bytes))


def with_passes(monkeypatch, gain=math.inf):
    """A LoRA step then spills only if that is `gain` times as fast as passes."""
    monkeypatch.setattr("megatrain_tiered.sizing.passes.SPILLING_GAIN", gain)


def with_slices(monkeypatch, tokens):
    monkeypatch.setattr("megatrain_tiered.sizing.choices.MICRO_BATCH_TOKENS", {"cpu": tokens, "cuda": tokens})


def tensors_in(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        assert found[name].flatten().view(torch.uint8).equal(value.flatten().view(torch.uint8)), name


def masters(store, step=None):
    opened = mt.Store.open(store)
    return {each.name: opened.tensor(each.name, step) for unit in opened.layout.units for each in unit.tensors}


def flat(tensors):
    return torch.cat([tensors[name].detach().double().cpu().flatten() for name in sorted(tensors)])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def invoke(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def run_cli(*arguments, **options):
    """As `invoke`, but in a process of its own, which takes seconds to import PyTorch."""
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def padded_batch(rows, device="cpu"):
    def pad(key, value):
        lists = [torch.tensor(row.get(key, row["input_ids"])) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(lists, batch_first=True, padding_value=value).to(device)

    return {
        "input_ids": pad("input_ids", 0),
        "attention_mask": (pad("input_ids", -1) >= 0).long(),
        "labels": pad("labels", -100),
    }


def train_reference(
    model, rows, *, batch_size, steps, learning_rate, weight_decay=0.0, max_grad_norm=1.0, compute=None
):
    """Trains `model` in place, on whole padded batches at a constant rate. Returns each step's loss and norm.

    `compute` is a copy of the model in another dtype, which then does forward and backward.
    """
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    groups = [
        {"params": [each for each in trained.values() if each.ndim > 1], "weight_decay": weight_decay},
        {"params": [each for each in trained.values() if each.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=learning_rate)
    batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    history = []
    for step in range(steps):
        if compute:
            compute.load_state_dict(model.state_dict())
        worker = (compute or model).train()
        worker.zero_grad()
        loss = worker(**padded_batch(batches[step % len(batches)], model.device), use_cache=False).loss
        loss.backward()
        for name, parameter in trained.items():
            parameter.grad = worker.get_parameter(name).grad.float()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), max_grad_norm)
        optimizer.step()
        history.append((loss.item(), norm.item()))
    return history


def weight_error(store, model, start):
    """|w - w_ref| / |w_ref - w_start| over the whole model."""
    expected = flat(dict(model.named_parameters()))
    return ((flat(masters(store)) - expected).norm() / (expected - start).norm()).item()


def snapshot(model):
    return flat(copy.deepcopy(dict(model.named_parameters())))


def first_gradients(store, rows, **options):
    """The loss and the gradients of one step on all of `rows`. With beta1 at 0, the first moment is the gradient."""
    options = {"device": "cpu", "compute_dtype": "fp32", "batch_size": len(rows), "gpu_tier": "off"} | options
    run = mt.train(store, rows, max_steps=1, adam_beta1=0, max_grad_norm=0, **options).store
    gradients = {}
    for _, unit in zarr.open_group(run / "checkpoints" / "step-00000001", mode="r").groups():
        moments = torch.from_numpy(unit["exp_avg"][:])
        for name, entry in unit.attrs["tensors"].items():
            gradients[name] = moments.narrow(0, entry["offset"], math.prod(entry["shape"])).view(entry["shape"])
    return metrics_of(run)[0]["loss"], gradients


def relative_error(found, expected):
    return ((found.cpu().double() - expected.cpu().double()).norm() / expected.cpu().double().norm()).item()


def flip(path):
    data = bytearray(path.read_bytes())
    data[40] ^= 1
    path.write_bytes(data)
