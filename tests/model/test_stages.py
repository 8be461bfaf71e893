"""The layers' arguments can be made again from the tokens alone, wherever the model says so."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.architectures import NAMES, architecture
from tests.model.support import staged_from
from tests.support import VOCABULARY, tiny_config, tiny_model


def remade_alike(model):
    staged = staged_from(model.config, buffers=model.state_dict())
    input_ids = torch.randint(3, VOCABULARY, (2, 19))
    _, calls = staged.embed(dict(model.named_parameters(remove_duplicate=False)), input_ids)
    pairs = zip(tree_leaves(calls), tree_leaves(staged.calls(input_ids)), strict=True)
    return staged.remakes_calls, all(a.equal(b) if torch.is_tensor(a) else a == b for a, b in pairs)


@pytest.mark.parametrize("name", NAMES)
def test_the_usual_architectures_make_the_same_arguments_again(name):
    assert remade_alike(architecture(name)) == (True, True)


def test_a_model_whose_layers_see_the_embedding_does_not():
    config = tiny_config("zamba2", layers_block_type=["hybrid"] * 3, num_key_value_heads=4, n_mamba_heads=4)
    assert remade_alike(tiny_model(config)) == (False, False)
