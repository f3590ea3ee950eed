"""On a mesh, a model holds shards of its heads, hidden channels and experts, and gives the results of one device."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jax_blockscale as jbs
from jax_blockscale import models
from support import checkpoint_files, meshes, tiny_models
from support.tiny_models import CONFIGS

TOKENS = tiny_models.tokens(2, 12)
SAMPLES = {("llama", "auto"), ("gpt_oss", "explicit"), ("deepseek_v3", "explicit"), ("gemma3_text", "auto")}

pytestmark = pytest.mark.usefixtures("on_cpu")


def line(devices, kind="explicit"):
    return jax.make_mesh((devices,), ("x",), (AxisType[kind.capitalize()],), devices=jax.devices("cpu")[:devices])


def share_on_a_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        pytest.param(family, kind, marks=[pytest.mark.thorough] * ((family, kind) not in SAMPLES))
        for family in CONFIGS
        for kind in ("auto", "explicit")
    ],
)
def test_logits_and_generation(family, kind, caplog):
    format = None if family == "gemma3_text" else "nvfp4"
    alone, sharded = (tiny_models.model(family, format=format, mesh=mesh) for mesh in (None, line(2, kind)))
    assert not caplog.text
    assert share_on_a_device(sharded.decoder.blocks) < 0.56
    caches = sharded.decoder.empty_caches(1, 512, 64, None)
    assert share_on_a_device(caches) == pytest.approx(1 if family == "deepseek_v3" else 0.5, abs=0.01)
    np.testing.assert_allclose(sharded(TOKENS), alone(TOKENS), rtol=0, atol=1e-4)
    given = tiny_models.prompts(2, 9)
    tiny_models.assert_is_greedy(alone, given, sharded.generate(given, max_tokens=10))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_what_the_shards_do_not_divide_stays_whole_and_is_named(kind, caplog):
    changes, mesh = {"intermediate_size": 192}, meshes.make(kind)
    alone, sharded = (tiny_models.model("llama", changes=changes, format="mxfp4", mesh=each) for each in (None, mesh))
    assert caplog.messages == [
        "4 shards would cut heads, blocks or experts, so every device holds all of mlp.down_proj, self_attn.k_proj, "
        "self_attn.v_proj"
    ]
    options = {"max_tokens": 6, "temperature": 1.0, "top_k": 50, "top_p": 0.9}
    expected = alone(TOKENS), alone.generate(TOKENS, **options), alone.perplexity(TOKENS)
    by_row = jax.device_put(TOKENS, jax.NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh) if kind == "explicit" else contextlib.nullcontext():
        np.testing.assert_allclose(sharded(by_row), expected[0], rtol=0, atol=1e-4)
        assert sharded.generate(TOKENS, **options) == expected[1]
        assert sharded.perplexity(TOKENS) == pytest.approx(expected[2], rel=1e-5)


def test_latent_attention_whose_queries_stay_whole(caplog):
    alone, sharded = (tiny_models.model("deepseek_v3", format="fp8_128x128", mesh=mesh) for mesh in (None, line(2)))
    assert ("q_b_proj" in caplog.text, "kv_b_proj" in caplog.text) == (True, False)
    tiny_models.assert_is_greedy(alone, given := tiny_models.prompts(3), sharded.generate(given, max_tokens=1))


@pytest.mark.parametrize("kind", ["explicit", pytest.param("auto", marks=pytest.mark.thorough)])
def test_adapters_train_merge_and_save(kind, tmp_path):
    @nnx.jit
    def descend(model):
        adapters = nnx.DiffState(0, nnx.LoRAParam)
        gradients = nnx.grad(lambda model: jnp.square(model(TOKENS)).mean(), argnums=adapters)(model)
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model, nnx.LoRAParam), gradients))

    source = tiny_models.write(tmp_path / "source", "qwen3_moe")
    alone, sharded = (models.load(source, format="mxfp4", dtype=jnp.float32, mesh=m) for m in (None, line(2, kind)))
    before = alone(TOKENS)
    for name, model in ("alone", alone), ("sharded", sharded):
        model.save(tmp_path / name)
        model.add_lora(4)
        descend(model)
        descend(model)
    checkpoint_files.assert_same(jbs.load(tmp_path / "sharded"), jbs.load(tmp_path / "alone"))
    assert np.abs(alone(TOKENS) - before).max() > 0.01
    sharded.merge_lora()
    assert share_on_a_device(sharded.decoder.blocks) < 0.56
    np.testing.assert_allclose(sharded(TOKENS), alone(TOKENS), rtol=0, atol=1e-4)
