"""Paging the hidden states of a step through the cache changes no bit, and frees the GPU of the batch's size."""

import json
import weakref

import pytest

import megatrain_tiered as mt
from megatrain_tiered.common.quantities import GIB, KIB
from megatrain_tiered.model.stages import StagedModel
from tests.support import (
    assert_same_bits,
    make_store,
    masters,
    metrics_of,
    random_rows,
    status_of,
    tiny_config,
    tiny_model,
    with_slices,
    with_spare_gpu_memory,
    with_window,
)

ROWS = random_rows(17, 20, 150)  # a last step of three micro-batches, and micro-batches of several chunks
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}  # which remembers the longest row so far


@pytest.mark.parametrize(
    ("config", "options", "placement"),
    [
        ({}, {}, {"cache_size": "128KiB"}),
        ({"tie_word_embeddings": True}, {"compute_dtype": "fp32"}, {"spare": 700 * KIB}),
        ({}, {"lean": True, "freeze": ["embed", "layers.0"]}, {"spare": 300 * KIB, "cache_size": "2MiB"}),
        ({}, {"freeze": ["model."]}, {}),
        ({"num_hidden_layers": 4}, {"slices": 64, "micro_batch_size": 1}, {"cache_size": "512KiB"}),
        ({"model_type": "mixtral", "num_local_experts": 4, "output_router_logits": True}, {}, {}),
        ({"model_type": "gpt2", "embd_pdrop": 0.1, "resid_pdrop": 0.1, "n_positions": 256}, {"lora_r": 2}, {}),
        ({"rope_parameters": DYNAMIC, "max_position_embeddings": 64}, {"max_length": 256}, {}),
    ],
    ids=["smallest-cache", "tier", "lean-frozen", "head-only", "slices", "mixture", "dropout", "dynamic"],
)
def test_a_window_changes_no_bit(tmp_path, monkeypatch, device, config, options, placement):
    store = make_store(tmp_path, tiny_model(tiny_config(attention_dropout=0.1, **config)), chunk_size="16KiB")
    options = {"batch_size": 12, "micro_batch_size": 2, "compute_dtype": "bf16", "max_steps": 3} | options
    options |= {"device": device, "eval_data": ROWS[:7], "eval_steps": 2}
    if slices := options.pop("slices", None):
        with_slices(monkeypatch, slices)
    mt.train(store, ROWS, output_dir=tmp_path / "whole", **options)

    with_window(monkeypatch)
    monkeypatch.setattr("megatrain_tiered.engine.compute.KEPT_CALL_TOKENS", 400)  # so that some are made anew
    with_spare_gpu_memory(monkeypatch, placement.get("spare", 0))
    mt.train(store, ROWS, output_dir=tmp_path / "paged", cache_size=placement.get("cache_size"), **options)

    assert [bool(status_of(tmp_path / each)["scheduler"]["pane_bytes"]) for each in ("whole", "paged")] == [False, True]
    assert_same_bits(masters(tmp_path / "paged"), masters(tmp_path / "whole"))
    whole, paged = (
        [(line["loss"], line.get("eval_loss")) for line in metrics_of(tmp_path / each)] for each in ("whole", "paged")
    )
    assert paged == whole


def test_the_14b_width_fits_a_small_gpu_at_any_batch(tmp_path):
    widths = {"hidden_size": 5120, "intermediate_size": 13824, "num_attention_heads": 40, "num_key_value_heads": 8}
    config = {"model_type": "qwen2", "num_hidden_layers": 2, "vocab_size": 152064, "dtype": "bfloat16", **widths}
    (tmp_path / "config.json").write_text(json.dumps(config))
    machine = {"gpu_model": "H200", "disk_bandwidth": "7GB/s", "host_memory": "64GiB", "gpu_memory": "8.5GiB"}
    small, large = (mt.plan(tmp_path, batch_size=size, gpu_tier="off", **machine) for size in (256, 1024))
    assert small["fits"] and large["fits"] and large["gpu_bytes"] < 8.5 * GIB
    assert large["gpu_bytes"] - small["gpu_bytes"] < 40 * (large["tokens"] - small["tokens"])  # ids and targets


def test_position_embeddings_do_not_pile_up_in_a_window(tmp_path, monkeypatch):
    store, alive, most, embed = make_store(tmp_path), weakref.WeakValueDictionary(), [], StagedModel.embed

    def watched(*arguments):
        hidden, calls = embed(*arguments)
        alive[len(most)] = calls[0].kwargs["position_embeddings"][0]
        most.append(len(alive))
        return hidden, calls

    with_window(monkeypatch)
    monkeypatch.setattr("megatrain_tiered.engine.compute.KEPT_CALL_TOKENS", 2 * 32)
    monkeypatch.setattr(StagedModel, "embed", watched)
    mt.train(store, random_rows(20, 32, 32), device="cpu", batch_size=20, micro_batch_size=1, no_save=True)
    assert max(most) == 3  # the two that are kept, and the one in use


def test_with_free_ram_half_full_micro_batches_need_no_disk(tmp_path, monkeypatch):
    store = make_store(tmp_path, chunk_size="256KiB")
    with_window(monkeypatch)
    with_slices(monkeypatch, 256)
    mt.train(store, random_rows(64, 130, 130), device="cpu", max_steps=3, no_save=True)
    line = metrics_of(store)[-1]
    assert (line["micro_batches"], line["disk_read_bytes"], line["disk_write_bytes"]) == (64, 0, 0)
