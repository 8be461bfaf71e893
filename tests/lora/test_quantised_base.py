import json

import pytest
import torch
from safetensors.torch import save_file

import megatrain_tiered as mt
from tests.architectures import architecture
from tests.distributed.support import train_on
from tests.interchange.test_quantised import as_bytes, quantise
from tests.lora.support import exported_adapter
from tests.support import assert_same_bits, invoke, masters, metrics_of, random_rows, slow, tensors_in, tiny_config

FP8 = {"quant_method": "fp8"}
RELEASES = {
    "fp8 experts": ("deepseek_v3", FP8 | {"weight_block_size": [16, 16]}, (16, 16)),
    "fp8 with ragged blocks": ("qwen3", FP8 | {"weight_block_size": [24, 48]}, (24, 48)),
    "fp8 by tensor": ("mixtral", FP8, (1000, 1000)),
    "mxfp8": ("llama", {"quant_method": "mxfp8"}, (1, 32)),
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}, None),
}


def release(folder, name, quantisation, block):
    architecture(name, torch.bfloat16).save_pretrained(folder)
    tensors = tensors_in(folder)
    for key, value in list(tensors.items()):
        if block and ".layers." in key and value.ndim == 2 and "gate.weight" not in key:
            tensors[key], exponents, _ = quantise(value, block)
            tensors[f"{key}_scale_inv"] = as_bytes(exponents) if block == (1, 32) else 1.37 * 2.0**exponents
        elif not block and key.endswith("_proj"):
            experts, inputs, outputs = tensors.pop(key).shape
            blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": torch.randint(118, 123, blocks.shape[:-1]).byte()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    return folder


@pytest.mark.parametrize(("name", "quantisation", "block"), RELEASES.values(), ids=RELEASES)
def test_a_kept_base_gives_the_result_of_its_widened_copy(tmp_path, monkeypatch, device, name, quantisation, block):
    monkeypatch.setattr("megatrain_tiered.store.widening._ELEMENTS_AT_ONCE", {"cpu": 1500, "cuda": 1500})
    source, results = release(tmp_path / "source", name, quantisation, block), []
    options = {"lora_r": 4, "max_steps": 3, "learning_rate": 1e-2, "device": device, "micro_batch_size": 2}
    options["compute_dtype"] = "fp32" if name in ("llama", "deepseek_v3") else "bf16"
    for kept in (True, False):
        store = mt.convert(source, tmp_path / f"store-{kept}", keep_quantized=kept, chunk_size="16KiB")
        matrices = [each for unit in store.layout.units[1:-1] for each in unit.tensors if each.name.endswith("_proj")]
        assert all(bool(each.quantisation) == kept for each in matrices) and store.layout.quantised == kept
        mt.train(store.path, random_rows(4), **options)
        mt.export(store.path, tmp_path / f"merged-{kept}")
        results.append(
            tensors_in(tmp_path / f"merged-{kept}") | exported_adapter(store.path, tmp_path / f"lora-{kept}")
        )
        results[-1]["losses"] = torch.tensor([line["loss"] for line in metrics_of(store.path)])
    assert_same_bits(*results)


def wide_config(folder, name, quantisation):
    experts = {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 16} if name == "gpt_oss" else {}
    config = tiny_config(name, hidden_size=256, intermediate_size=512, num_hidden_layers=4, dtype="bfloat16", **experts)
    (folder / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": quantisation}))
    return folder


@pytest.mark.parametrize(
    ("name", "quantisation", "most"),
    [slow("llama", FP8, 1.2), ("gpt_oss", {"quant_method": "mxfp4"}, 0.6)],
)
def test_a_random_base_has_its_own_bytes_on_disk_and_in_a_step(tmp_path, name, quantisation, most):
    source = wide_config(tmp_path, name, quantisation)
    kept, wide = (
        mt.convert(source, tmp_path / str(each), random_init=True, keep_quantized=each, chunk_size="16KiB")
        for each in (True, False)
    )
    options = {"lora_r": 1, "max_steps": 2, "compute_dtype": "bf16", "cache_size": "128KiB", "device": "cpu"}
    planned = [mt.plan(each, random_rows(2), keep_quantized=True, **options) for each in (source, kept.path)]

    mt.train(kept.path, random_rows(2), **options)

    parameters, files = kept.layout.parameters, list(kept.checkpoint_path(0).glob("*/*/c/*"))
    assert parameters == wide.layout.parameters == planned[0]["parameters"]
    assert sum(path.stat().st_size for path in files) < most * parameters
    assert metrics_of(kept.path)[-1]["planes"]["weight"]["read_bytes"] < 2 * most * parameters
    assert planned[0]["disk_read_bytes"] == pytest.approx(planned[1]["disk_read_bytes"], rel=0.3)  # in other chunks
    for key, values in masters(wide.path).items():
        assert kept.tensor(key, 0).std().item() == pytest.approx(values.std().item(), rel=0.1), key


def test_ranks_gather_the_bytes_of_a_kept_base(tmp_path):
    source = release(tmp_path / "source", *RELEASES["fp8 experts"])
    options = {"lora_r": 2, "max_steps": 2, "device": "cpu", "compute_dtype": "bf16"}
    for kept in (True, False):
        train_on(2, mt.convert(source, tmp_path / str(kept), keep_quantized=kept).path, random_rows(4), **options)
    assert_same_bits(masters(tmp_path / "True"), masters(tmp_path / "False"))


def test_experts_whose_blocks_do_not_line_up_are_widened_with_a_warning(tmp_path, caplog):
    source = release(tmp_path / "source", "qwen3_moe", FP8 | {"weight_block_size": [24, 16]}, (24, 16))
    kept, wide = (mt.convert(source, tmp_path / str(each), keep_quantized=each).path for each in (True, False))
    assert "2 quantised tensors, such as model.layers.1.mlp.experts.gate_up_proj, are widened" in caplog.text
    assert_same_bits(masters(kept), masters(wide))


def test_training_the_base_is_refused_with_the_fix(tmp_path):
    source = release(tmp_path / "source", *RELEASES["mxfp4"])
    assert "ready for LoRA" in invoke("convert", source, tmp_path / "store", "--keep-quantized").stdout
    for command in (mt.train, mt.plan):
        with pytest.raises(mt.MegatrainError, match="--lora-r 16, or convert the model without --keep-quantized"):
            command(tmp_path / "store", random_rows(2), device="cpu")
    assert json.loads((tmp_path / "store/store.json").read_text())["format"] == 3


def test_a_model_that_is_not_quantised_has_nothing_to_keep(tmp_path):
    architecture("llama").save_pretrained(tmp_path / "source")
    with pytest.raises(mt.MegatrainError, match="has no quantization_config"):
        mt.convert(tmp_path / "source", tmp_path / "store", keep_quantized=True)
    assert not (tmp_path / "store").exists()
