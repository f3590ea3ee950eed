"""Adapters train on frozen weights, merge into wider ones, and are stored whole. tests/interop compares with PEFT."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale import models
from jax_blockscale.nnx import QuantizedParam
from support import tiny_models
from support.tiny_models import edit, with_random_adapters

TOKENS = tiny_models.tokens(2, 8)
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"

pytestmark = pytest.mark.usefixtures("on_cpu")


def loss(model, remat=False):
    return optax.softmax_cross_entropy_with_integer_labels(model(TOKENS, remat=remat)[:, :-1], TOKENS[:, 1:]).mean()


@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("gpt_oss", marks=pytest.mark.thorough)])
def test_adapters_learn_and_the_packed_weights_stay(family):
    @nnx.jit
    def step(model, optimizer):
        value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, True)
        optimizer.update(model, gradients)
        return value

    model = tiny_models.model(family, jnp.bfloat16, format="mxfp4")
    frozen, before = jax.tree.leaves(jax.device_get(nnx.state(model))), loss(model)
    model.add_lora(4)
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.LoRAParam)
    losses = [float(step(model, optimizer)) for _ in range(10)]
    assert losses[0] == pytest.approx(float(before), rel=1e-3)
    assert losses[-1] < 0.5 * losses[0]
    adapters, rest = nnx.state(model, nnx.LoRAParam, ...)
    assert all(leaf.any() for leaf in jax.tree.leaves(adapters))
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(rest), frozen)


def test_merging_keeps_the_update_and_generation_sees_it(tmp_path):
    model = models.load(tiny_models.write(tmp_path / "base", "deepseek_v3"), format="nvfp4", dtype=jnp.float32)
    before = model(TOKENS)
    adapted = with_random_adapters(model, targets=["kv_b_proj", "q_a_proj", "layers.0.mlp.up_proj"])(TOKENS)
    assert np.abs(adapted - before).max() > 0.1
    tiny_models.assert_is_greedy(model, given := tiny_models.prompts(4), model.generate(given, max_tokens=4))
    with pytest.raises(ValueError, match="call merge_lora first"):
        model.save(tmp_path / "merged")

    model.merge_lora()
    assert not nnx.state(model, nnx.LoRAParam)
    assert isinstance(model.decoder.blocks[1].attention.out.kernel, QuantizedParam)
    model.save(tmp_path / "merged")
    for merged in model, models.load(tmp_path / "merged", dtype=jnp.float32):
        np.testing.assert_allclose(merged(TOKENS), adapted, rtol=0, atol=1e-4)


def test_saved_adapters_replace_a_models_own_and_leave_other_files_alone(tmp_path, caplog):
    model = with_random_adapters(models.load(tiny_models.write(tmp_path, "llama")), targets="q_proj")
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    model.save_lora(tmp_path)
    after = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert after.keys() - before.keys() == {"adapter_config.json", "adapter_model.safetensors"}
    assert before.items() <= after.items()
    other = with_random_adapters(models.load(tmp_path))
    other.load_lora(tmp_path)
    np.testing.assert_array_equal(other(TOKENS), model(TOKENS))
    assert "also has an adapter" in caplog.text
    other.merge_lora()
    other.save(tmp_path / "merged")  # where transformers would apply a copy of the adapter a second time
    assert {path.name for path in (tmp_path / "merged").iterdir()} == before.keys()


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora=true"),
        ({"peft_type": "IA3"}, {}, 'peft_type="IA3"'),
        ({"init_lora_weights": "pissa"}, {}, 'init_lora_weights="pissa"'),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        ({"alpha_pattern": {"(": 1}}, {}, "regular expressions"),
        ({"r": 5}, {}, "has the shapes"),
        ({}, {f"{Q_PROJ}.lora_B.weight": np.ones((3, 4))}, "has the shapes"),
        ({}, {"base_model.model.lm_head.lora_A.weight": np.ones((4, 128))}, "has base_model.model.lm_head"),
        ({}, {f"{Q_PROJ}.lora_magnitude_vector": np.ones(128)}, "lora_magnitude_vector"),
    ],
)
def test_an_adapter_that_would_not_be_applied_whole_changes_nothing(config, tensors, message, tmp_path):
    model = with_random_adapters(tiny_models.model("llama"), targets="q_proj")
    model.save_lora(tmp_path)
    edit(tmp_path / "adapter_config.json", **config)
    jbs.save(tmp_path / "new", jbs.load(tmp_path) | tensors)
    (tmp_path / "new/model.safetensors").replace(tmp_path / "adapter_model.safetensors")
    before = jax.tree.leaves(model)
    with pytest.raises(ValueError, match=message):
        model.load_lora(tmp_path)
    assert list(map(id, jax.tree.leaves(model))) == list(map(id, before))


def test_wrong_calls(tmp_path):
    model = tiny_models.model("qwen3_moe")
    for call, message in [
        (lambda: model.add_lora(targets=["q_proj", "lm_head"]), "must name linear layers of the blocks: down_proj,"),
        (lambda: model.add_lora(0), "rank must be"),
        (lambda: model.add_lora(alpha=0), "alpha must be"),
        (model.merge_lora, "no adapters"),
        (lambda: model.save_lora(tmp_path), "no adapters"),
        (lambda: model.load_lora(tmp_path), "has no adapter_config.json"),
        (lambda: (model.add_lora(), model.add_lora()), "has adapters already"),
    ]:
        with pytest.raises((FileNotFoundError, ValueError), match=message):
            call()
