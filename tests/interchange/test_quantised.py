import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import megatrain_tiered as mt
from tests.architectures import architecture
from tests.support import assert_same_bits, tensors_in

COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


def exported_after(tmp_path, tensors, quantisation):
    source = tmp_path / "source"
    save_file(tensors, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    mt.export(mt.convert(source, tmp_path / "store").path, tmp_path / "out")
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    return tensors_in(tmp_path / "out")


@pytest.mark.parametrize(
    ("quantisation", "suffix", "block"),
    [
        ({"quant_method": "fp8", "weight_block_size": [24, 48]}, "_scale_inv", (24, 48)),  # with ragged edges
        (COMPRESSED, "_scale", (1, 1000)),
        ({"quant_method": "fp8"}, "_scale_inv", (1000, 1000)),
        (COMPRESSED | {"config_groups": {"a": {"weights": {"block_structure": [40, 40]}}}}, "_scale", (40, 40)),
    ],
    ids=["blocks", "rows", "whole", "blocks that a guess would halve"],
)
def test_fp8_is_dequantised(tmp_path, quantisation, suffix, block):
    architecture("deepseek_v3", torch.bfloat16).save_pretrained(tmp_path / "source")
    expected = tensors_in(tmp_path / "source")
    tensors = dict(expected)
    for name in [name for name in expected if name.endswith("_proj.weight")]:
        weight, (height, width) = expected[name].float(), block
        scales = torch.empty(-(-weight.shape[0] // height), -(-weight.shape[1] // width))
        narrow, restored = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
        for row, column in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
            part = slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width)
            scales[row, column] = weight[part].abs().max() / 448
            narrow[part] = weight[part] / scales[row, column]
            restored[part] = narrow[part].float() * scales[row, column]
        tensors |= {name: narrow, name + suffix: scales.squeeze() if height == 1000 else scales}
        tensors[name.replace(".weight", ".input_scale")] = torch.ones(())
        expected[name] = restored.bfloat16()

    assert_same_bits(exported_after(tmp_path, tensors, quantisation), expected)


def test_mxfp4_is_dequantised_as_transformers_does_it(tmp_path):
    architecture("gpt_oss", torch.bfloat16).save_pretrained(tmp_path / "source")
    expected = tensors_in(tmp_path / "source")
    tensors = dict(expected)
    for name in [name for name in expected if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 130, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales).cpu()

    assert len(tensors) == len(expected) + 6
    assert_same_bits(exported_after(tmp_path, tensors, {"quant_method": "mxfp4"}), expected)
