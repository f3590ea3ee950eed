"""`jax-blockscale quantize` writes files that inference servers can read. tests/interop has transformers load them."""

import json
import re

import numpy as np
import pytest

import jax_blockscale as jbs
from support import checkpoint_files
from support.checkpoint_files import BF16, E4M3, FIXTURES
from support.oracles import oracle

LINEAR = ["layers.0.mlp.gate_proj.weight", "layers.0.self_attn.q_proj.weight", "blk.0.attn_output.weight"]
SENSITIVE = [
    *("model.embed_tokens.weight", "lm_head.weight", "layers.0.mlp.gate.weight", "layers.0.mlp.router.weight"),
    *("layers.0.q_norm.weight", "token_embd.weight", "output.weight", "blk.0.ffn_gate_inp.weight", "layers.0.table"),
]


@pytest.fixture
def source(tmp_path, rng):
    tensors = {name: rng.normal(size=(8, 64)).astype(BF16) for name in LINEAR + SENSITIVE}
    tensors |= {"experts": rng.normal(size=(2, 8, 64)).astype(BF16), "bias": np.ones(8, np.float32)}
    folder = checkpoint_files.write(tmp_path / "source", tensors, model_type="llama")
    for name in "tokenizer.json", "generation_config.json", "pytorch_model.bin":
        (folder / name).write_text(name)
    return folder


def quantized(folder):
    return {name: q for name, q in jbs.load(folder).items() if isinstance(q, jbs.QuantizedArray)}


def relative_error(q, x):
    return f"{np.linalg.norm(oracle.values(q) - oracle.values(x)) / np.linalg.norm(oracle.values(x)):.2%}"


def test_quantize(run, source, tmp_path):
    rows = run("quantize", source, tmp_path / "out", "--format", "NVFP4")
    before = jbs.load(source)
    expected = before | {name: jbs.quantize(before[name], "nvfp4", scale_rule="mse") for name in LINEAR}
    checkpoint_files.assert_same(jbs.load(tmp_path / "out"), expected)
    for name in LINEAR:
        assert rows[name] == ["8 x 64", "1.0 kB", "320 B", relative_error(expected[name], before[name])]

    config = checkpoint_files.config(tmp_path / "out")
    assert (config["model_type"], config["quantization_config"]["format"]) == ("llama", "nvfp4-pack-quantized")
    written = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert written.keys() == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert written["tokenizer.json"] == b"tokenizer.json"


@pytest.mark.parametrize(("format", "dtype"), [("uint4_g64", np.float16), ("int8_g32", np.float32)])
def test_integer_formats(run, tmp_path, rng, format, dtype):
    x, short = (rng.normal(size=(8, length)).astype(dtype) for length in (64, 48))
    source = checkpoint_files.write(tmp_path / "source", {"up.weight": x, "down.weight": short})
    rows = run("quantize", source, tmp_path / "out", "--format", format)
    expected = jbs.quantize(x, format, scale_rule="mse")
    checkpoint_files.assert_same(jbs.load(tmp_path / "out"), {"up.weight": expected, "down.weight": short})
    assert rows["up.weight"][-1] == relative_error(expected, x)
    assert checkpoint_files.config(tmp_path / "out")["quantization_config"]["format"] == "pack-quantized"


def test_quantizing_reordered_gptq_again(run, tmp_path):
    source = FIXTURES / "integers" / "autogptq_desc_act"
    assert run("inspect", source)["up.weight"] == ["int4_g32", "32 x 128", "2.8 kB"]
    run("quantize", source, tmp_path, "--format", "uint4_g64")
    values = np.load(source.parent / "expected.npz")[source.name]
    expected = jbs.quantize(values, "uint4_g64", scale_rule="mse")
    np.testing.assert_array_equal(oracle.values(jbs.load(tmp_path)["up.weight"]), oracle.values(expected))
    assert checkpoint_files.snapshot(tmp_path).keys() == {"config.json", "model.safetensors"}


def test_patterns_and_quantizing_again(run, source, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    run("quantize", source, first, "-f", "mxfp8", "--include", "experts", "--include", "lm_*")
    assert quantized(first).keys() == {"experts", "lm_head.weight"}
    rows = run(
        "quantize", first, second, "-f", "mxfp4", "--scale-rule", "floor", "--exclude", "*.mlp.*", "--exclude", "blk.*"
    )
    old, new = quantized(first), quantized(second)
    assert {name: q.format for name, q in new.items()} == {
        "experts": "mxfp4",
        LINEAR[1]: "mxfp4",
        "lm_head.weight": "mxfp8_e4m3",
    }
    oracle.assert_same_bytes(new["experts"], jbs.quantize(jbs.dequantize(old["experts"]), "mxfp4", scale_rule="floor"))
    oracle.assert_same_bytes(new["lm_head.weight"], old["lm_head.weight"])
    assert rows["experts"][-1] == relative_error(new["experts"], old["experts"])


def test_quantize_refuses(run, source, tmp_path):
    before, out = checkpoint_files.read(source), tmp_path / "out"
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "model.safetensors").symlink_to(source / "model.safetensors")
    for arguments, message in [
        ((source, tmp_path / "link", "--overwrite"), "holds the source"),
        ((source / "model.safetensors", source, "--overwrite"), "holds the source"),
        ((tmp_path / "linked", source, "--overwrite"), "holds the source"),
        ((source, tmp_path), "is not empty"),
        ((source, out, "--include", "bias"), "'bias' matches no floating-point matrix"),
        ((source, out, "--exclude", "mlp"), "'mlp' matches no tensor"),
        ((source, out, "--exclude", "*"), "nothing to quantize"),
    ]:
        assert message in run("quantize", *arguments, "-f", "mxfp4", code=1)
    checkpoint_files.assert_same(checkpoint_files.read(source), before)

    checkpoint_files.write(source, {"up.weight": np.full((8, 64), np.inf, BF16)})
    assert "up.weight: it holds NaN or infinity" in run("quantize", source, out, "-f", "mxfp4", code=1)
    assert not list(out.iterdir())


@pytest.fixture
def export(run, tmp_path, rng):
    def export(shapes, format, *options, **config):
        """Quantizes random tensors into the folder "out". Returns them, and the rows of the report."""
        sizes = {name: 2.0 ** (number % 5) for number, name in enumerate(shapes)}
        tensors = {name: (rng.normal(size=shape) * sizes[name]).astype(BF16) for name, shape in shapes.items()}
        source = checkpoint_files.write(tmp_path / "in", tensors, **config)
        return tensors, run("quantize", source, tmp_path / "out", "-f", format, "--overwrite", *options)

    return export


def scheme(folder):
    return checkpoint_files.config(folder)["quantization_config"]


def says(rows, words):
    return any(words in row for row in rows)


@pytest.mark.parametrize(
    ("parent", "fused", "alone"),
    [
        ("self_attn", ["q_proj", "k_proj", "v_proj"], "o_proj"),
        ("mlp", ["gate_proj", "up_proj"], "down_proj"),
        ("block_sparse_moe.experts.3", ["w1", "w3"], "w2"),
        ("self_attn", ["q_a_proj", "kv_a_proj_with_mqa"], "q_b_proj"),
        ("linear_attn", ["in_proj_qkv", "in_proj_z"], "out_proj"),
        ("attention.self", ["query", "key", "value"], "dense"),
    ],
)
def test_vllms_rule_for_fused_layers(export, tmp_path, parent, fused, alone):
    """vLLM concatenates the elements and the block scales, and divides by the largest of the global scales."""
    names = [f"layers.0.{parent}.{leaf}.weight" for leaf in fused]
    others = [f"layers.0.{parent}.{alone}.weight", f"layers.1.{parent}.{fused[0]}.weight"]
    tensors, _ = export(dict.fromkeys(names + others, (8, 64)), "nvfp4")
    stored, loaded = checkpoint_files.read(tmp_path / "out"), jbs.load(tmp_path / "out")
    data, scales, divisors = (
        np.concatenate([stored[f"{name}_{part}"] for name in names]) for part in ("packed", "scale", "global_scale")
    )
    elements = oracle.E2M1[np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1)]
    served = elements * scales.astype(np.float64).repeat(16, axis=-1) / divisors.max()
    as_one = jbs.quantize(np.concatenate([tensors[name] for name in names]), "nvfp4", scale_rule="mse")
    np.testing.assert_allclose(served, oracle.values(as_one), rtol=2.0**-23)
    np.testing.assert_array_equal(
        np.concatenate([oracle.values(loaded[name]) for name in names]), oracle.values(as_one)
    )
    for name in others:
        oracle.assert_same_bytes(loaded[name], jbs.quantize(tensors[name], "nvfp4", scale_rule="mse"))


def test_a_matrix_that_is_nvfp4_already_joins_its_fused_group(export, run, tmp_path):
    export({"q_proj.weight": (8, 64), "k_proj.weight": (8, 64)}, "nvfp4", "--include", "q_*")
    run("quantize", tmp_path / "out", tmp_path / "again", "-f", "nvfp4")
    stored = checkpoint_files.read(tmp_path / "again")
    assert stored["q_proj.weight_global_scale"] == stored["k_proj.weight_global_scale"]


def test_what_stays_plain_is_reported_and_declared(export, tmp_path):
    left = {
        "encoder.block.0.SelfAttention.relative_attention_bias.weight": ((32, 64), "an embedding"),
        "transformer.w.weight": ((24, 64), "an embedding"),
        "transformer.output_layer.weight": ((8, 64), "a head"),
        "layers.0.mlp.gate.wg.weight": ((8, 64), "a router"),
        "visual.blocks.0.mlp.down_proj.weight": ((8, 64), "in a vision"),
        "layers.0.mlp.down_proj.weight": ((8, 40), "K ends inside a block"),
        "layers.2.mlp.experts.0.down_proj.weight": ((8, 40), "K ends inside a block"),
        "layers.2.mlp.experts.0.up_proj.weight": ((40, 64), "K ends inside a block"),
    }
    taken = {"layers.0.mlp.up_proj.weight": (24, 64), "layers.1.mlp.down_proj.weight": (8, 64)}
    _, rows = export(taken | {name: shape for name, (shape, _) in left.items()}, "nvfp4", vocab_size=24)
    assert quantized(tmp_path / "out").keys() == taken.keys()
    assert all(reason in rows[name][0] for name, (_, reason) in left.items())
    assert not says(rows, "Only jax_blockscale")

    ignore = scheme(tmp_path / "out")["ignore"]
    patterns = [each.removeprefix("re:") for each in ignore if each.startswith("re:")]
    for name in *taken, *left:
        module = name.removesuffix(".weight")
        assert (module in ignore) == (name in left)
        assert any(re.match(pattern, f"model.language_model.{module}") for pattern in patterns) == (name in left)


def test_names_stay_text_in_patterns(export, tmp_path):
    export({"a+.weight": (8, 40), "a(.weight": (8, 40), "aa.weight": (8, 64)}, "mxfp4")
    patterns = [each.removeprefix("re:") for each in scheme(tmp_path / "out")["ignore"] if each.startswith("re:")]
    assert [any(re.match(each, name) for each in patterns) for name in ("a+", "a(", "aa")] == [True, True, False]


def test_plain_experts_are_declared_for_block_fp8(export, tmp_path):
    stacks = {
        "layers.0.mlp.experts.down_proj": (2, 8, 128),
        "layers.1.block_sparse_moe.input_linear.weight": (2, 8, 128),
    }
    export(
        stacks | {"layers.0.mlp.up.weight": (128, 128), "layers.1.block_sparse_moe.up.weight": (128, 128)},
        "fp8_128x128",
    )
    declared = set(scheme(tmp_path / "out")["modules_to_not_convert"])
    assert declared == {"layers.0.mlp.experts", "layers.1.block_sparse_moe.experts", "lm_head"}


def test_fp8_row_experts_declare_dynamic_activations(export, tmp_path):
    export({"layers.0.mlp.experts.0.up_proj.weight": (8, 64), "layers.0.self_attn.q_proj.weight": (8, 64)}, "fp8_row")
    dense, experts = scheme(tmp_path / "out")["config_groups"].values()
    assert (dense["targets"], dense["input_activations"]) == (["Linear"], None)
    assert re.match(experts["targets"][0].removeprefix("re:"), "model.layers.0.mlp.experts.0.up_proj")
    assert experts["input_activations"].items() >= {"strategy": "token", "dynamic": True}.items()


@pytest.mark.parametrize(
    ("shapes", "config", "is_conv1d"),
    [
        ({}, {"model_type": "gpt2"}, True),
        ({"h.0.attn.c_attn.weight": (32, 96)}, {}, True),
        ({"h.0.mlp.c_proj.weight": (96, 32), "h.0.mlp.c_proj.bias": (32,)}, {}, True),
        ({"h.0.attn.c_attn.weight": (96, 32)}, {"model_type": "gpt_bigcode"}, False),
    ],
)
def test_conv1d_is_quantized_along_k_or_not_at_all(export, tmp_path, shapes, config, is_conv1d):
    name = "h.0.attn.c_proj.weight"
    shapes = shapes | {name: (32, 32), "up.weight": (8, 32)}
    export(shapes, "mxfp8", **config)
    assert (name not in quantized(tmp_path / "out")) == is_conv1d
    tensors, rows = export(shapes, "mxfp8", "--include", name, **config)
    oracle.assert_same_bytes(
        quantized(tmp_path / "out")[name], jbs.quantize(tensors[name], "mxfp8", axis=-1 - is_conv1d, scale_rule="mse")
    )
    assert says(rows, "Only jax_blockscale") == is_conv1d


def test_stacks_that_are_stored_k_first_are_quantized_along_k(export, tmp_path):
    shapes = {"mlp.experts.gate_up_proj": (2, 64, 64), "mlp.experts.down_proj": (2, 32, 64)}
    tensors, _ = export(shapes, "mxfp4", "--include", "*_proj")
    checkpoint_files.assert_same(
        jbs.load(tmp_path / "out"), {name: jbs.quantize(x.mT, "mxfp4", scale_rule="mse") for name, x in tensors.items()}
    )


@pytest.mark.parametrize(
    ("format", "options"), [("mxint8", []), ("mxfp4", ["--include", "odd.weight"]), ("mxfp4", ["--include", "embed*"])]
)
def test_a_private_file_is_asked_for_and_reported(export, tmp_path, format, options):
    _, rows = export({"up.weight": (8, 64), "odd.weight": (8, 40), "embed.weight": (8, 64)}, format, *options)
    assert scheme(tmp_path / "out") == {"quant_method": "jax_blockscale"}
    assert says(rows, "Only jax_blockscale can read")


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_packed_experts_do_not_make_an_export_private(run, tmp_path, format):
    error = run("quantize", FIXTURES / "gpt_oss", tmp_path / "out", "-f", format, code=1)
    assert re.search(r"no scheme that other tools read holds .*experts\.down_proj.* --include", error)


@pytest.mark.parametrize("fixture", ["modelopt_nvfp4", "compressed_tensors_nvfp4"])
def test_quantizing_again_drops_the_scales_that_it_made_stale(run, tmp_path, fixture):
    rows = run("quantize", FIXTURES / fixture, tmp_path / "out", "-f", "mxfp8", "--exclude", "*.mlp.*")
    kept = [name for name in checkpoint_files.read(tmp_path / "out") if "input" in name and "norm" not in name]
    assert sorted(kept) == [f"model.layers.0.mlp.{name}_proj.input_global_scale" for name in ("down", "gate", "up")]
    assert says(rows, "Dropped 4 tensors")
    groups = scheme(tmp_path / "out")["config_groups"].values()
    assert {group["format"][:5]: bool(group["input_activations"]) for group in groups} == {
        "mxfp8": False,
        "nvfp4": True,
    }
    assert not (tmp_path / "out" / "hf_quant_config.json").exists()


def test_mistrals_own_config_no_longer_names_the_former_scheme(run, tmp_path):
    tensors = {"w1.weight": np.ones((8, 64), E4M3), "w1.qscale_weight": np.float32(2), "w1.qscale_act": np.float32(3)}
    source = checkpoint_files.write(tmp_path / "in", tensors, file="consolidated.safetensors")
    (source / "params.json").write_text(json.dumps({"dim": 64, "quantization": {"qformat_weight": "fp8_e4m3"}}))
    run("quantize", source, tmp_path / "out", "-f", "mxfp4")
    assert json.loads((tmp_path / "out" / "params.json").read_text()) == {"dim": 64}
    ((name, q),) = jbs.load(tmp_path / "out").items()
    assert (name, set(oracle.values(q).flat)) == ("w1.weight", {2})


def test_every_file_but_the_weights_comes_along(run, source):
    needed = ["sentencepiece.bpe.model", "toy_layers.py", "code/config.json", "2_Dense/model.safetensors", "voices.pt"]
    others = ["model.fp16.safetensors", "original/consolidated.00.pth", "onnx/model.onnx", "model.Q8_0.gguf"]
    others += ["model.safetensors.index.json", ".git/config", ".env", "code/__pycache__/a.pyc", "out/earlier.txt"]
    for name in needed + others:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
    run("quantize", source, source / "out", "-f", "mxfp4", "--overwrite", "--max-shard-size", "12kB")
    written = checkpoint_files.snapshot(source / "out")
    assert all(written.pop(name) == name.encode() for name in [*needed, "tokenizer.json", "generation_config.json"])
    shards = {f"model-0000{number}-of-00002.safetensors" for number in (1, 2)}
    assert written.keys() == {"config.json", "earlier.txt", "model.safetensors.index.json", *shards}
    assert quantized(source / "out").keys() == set(LINEAR)


def test_a_lone_file_does_not_take_its_neighbours_along(run, source, tmp_path):
    (source / "model.safetensors").rename(source / "download.safetensors")
    (source / "taxes.pdf").write_text("private")
    run("quantize", source / "download.safetensors", tmp_path / "out", "-f", "mxfp4")
    assert checkpoint_files.snapshot(tmp_path / "out").keys() == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
    }


def test_formats_by_pattern(run, source, tmp_path):
    run("quantize", source, tmp_path / "out", "-f", "nvfp4", "-f", "*.mlp.*=fp8_row", "-f", "blk.*=none")
    formats = {name: q.format for name, q in quantized(tmp_path / "out").items()}
    assert formats == {LINEAR[0]: "fp8_row", LINEAR[1]: "nvfp4"}
    assert checkpoint_files.config(tmp_path / "out")["quantization_config"]["format"] == "mixed-precision"
    run("quantize", source, tmp_path / "head", "-f", "lm_head.weight=mxfp8")
    assert list(quantized(tmp_path / "head")) == ["lm_head.weight"]
    assert "'mlp' matches no tensor" in run("quantize", source, tmp_path / "no", "-f", "mlp=fp8_row", code=1)
    options = "-f", "nvfp4", "-f", "*.mlp.*=fp8_row", "--scale-rule", "mse"
    assert "does not apply to fp8_row" in run("quantize", source, tmp_path / "no", *options, code=2)
