"""`load` calibrates every family, and what it finds is saved. Formats go by pattern, and layers can be ranked."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_blockscale as jbs
from jax_blockscale import models
from jax_blockscale.cli.main import main
from jax_blockscale.models import key_statistics, saving
from jax_blockscale.models.calibration import Samples
from jax_blockscale.models.key_statistics import KeyStatistics
from jax_blockscale.models.layers.rope import Rope
from support import tiny_models

# Few distinct tokens make the inputs as correlated as those of a real model are.
SAMPLE, OTHER = (tiny_models.tokens(4, 64, seed=seed) % 12 for seed in (0, 1))
TEXT = "".join(np.random.default_rng(0).choice(list("abcdefgh "), 256))

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_models.add_tokenizer(tiny_models.write(tmp_path_factory.mktemp("llama"), "llama"))


@pytest.fixture(scope="module")
def calibrated(folder):
    return models.load(folder, format="nvfp4", calibration=TEXT)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def formats(model):
    return {name: x.format for name, x in saving.tensors_of(model.decoder) if isinstance(x, jbs.QuantizedArray)}


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=pytest.mark.slow if each == "gpt_oss" else pytest.mark.thorough)
        for each in tiny_models.CONFIGS
    ],
)
def test_every_layer_of_a_family_loses_less(family, tmp_path, caplog):
    tiny_models.write(tmp_path, family)
    original, nearest = models.load(tmp_path), models.load(tmp_path, format="mxfp4")
    model = models.load(tmp_path, format="mxfp4", calibration=SAMPLE)
    before, after = (each.score(OTHER, against=original)["kl_divergence"] for each in (nearest, model))
    assert after < 0.75 * before
    assert len(model.calibration_errors) >= 8
    assert all(error.after < error.before for error in model.calibration_errors)
    assert (formats(model), caplog.messages) == (formats(nearest), [])


@pytest.mark.slow
def test_the_command_writes_what_the_model_saves_and_reports_each_layer(folder, calibrated, tmp_path, capsys):
    (sample := tmp_path / "sample.txt").write_text(TEXT, "utf-16")
    assert main(["quantize", str(folder), str(tmp_path / "command"), "-f", "nvfp4", "--calibrate", str(sample)]) == 0
    calibrated.save(tmp_path / "model")
    assert files(tmp_path / "command") == files(tmp_path / "model")
    first, lines = calibrated.calibration_errors[0], capsys.readouterr().out.splitlines()
    assert first.name == "model.layers.0.self_attn.q_proj+k_proj+v_proj"
    assert lines[1].split() == [first.name, "256", f"{first.before:.2%}", f"{first.after:.2%}"]

    tensors = jbs.load(tmp_path / "command")
    scales = (tensors[f"model.layers.0.self_attn.{name}_proj.weight"].to_packed().tensor_scale for name in "qkv")
    assert len(np.unique(np.concatenate([*scales]))) == 1


@pytest.mark.slow
def test_the_command_calibrates_an_integer_format(folder, tmp_path):
    (sample := tmp_path / "sample.txt").write_text(TEXT)
    assert main(["quantize", str(folder), str(tmp_path / "out"), "-f", "uint4_g32", "--calibrate", str(sample)]) == 0
    original, nearest, model = (
        models.load(folder),
        models.load(folder, format="uint4_g32"),
        models.load(tmp_path / "out"),
    )
    before, after = (each.score(TEXT[::-1], against=original)["kl_divergence"] for each in (nearest, model))
    assert after < 0.75 * before
    assert formats(model) == formats(nearest)


@pytest.mark.slow
def test_the_statistics_of_the_keys_go_with_the_weights(folder, calibrated, tmp_path):
    def conditioning(source, format="mxfp4"):
        return models.load(source).decoder.empty_caches(1, 64, 64, format)[1]._conditioning

    calibrated.save(saved := tmp_path / "saved")
    halves = np.split(calibrated.decoder.key_statistics.gain[0, 1], 2, axis=-1)  # the model interleaves those of a head
    np.testing.assert_array_equal(conditioning(saved).gain[0], np.stack(halves, axis=-1).reshape(2, 32))
    assert conditioning(saved, "mxfp8") is None

    shutil.copytree(saved, damaged := tmp_path / "damaged")
    (path := damaged / "key_conditioning.npz").write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="is damaged"):
        models.load(damaged)
    np.savez(path, gain=np.ones((1, 2, 2, 16)))
    with pytest.raises(ValueError, match=r"statistics for keys of \(2, 2, 32\)"):
        models.load(damaged)

    models.load(folder).save(saved, overwrite=True)
    assert (conditioning(saved).gain == 1).all()  # it only rotates


def test_each_capacity_has_the_gains_of_its_own_positions():
    """The keys and queries have one channel each of a pair that RoPE turns by 1/1024 radians a token."""
    query, key = (np.tile(np.float32(each), (1, 2048, 1, 1)) for each in ([0, 1], [1, 0]))
    statistics = KeyStatistics(key_statistics.fit(query, key, Rope((2.0**-10,), 4096), 4096)[:, None])
    for capacity, positions in (24, 512), (512, 512), (513, 1024), (4096, 4096):
        cosines = np.mean(np.cos(np.arange(positions) / 1024) ** 2)
        gain = (cosines / (1 - cosines)) ** 0.25
        np.testing.assert_allclose(statistics.conditioning(0, capacity).gain, [[gain, 1 / gain]], rtol=2e-3)
    assert statistics.conditioning(0, 4097).gain is None


@pytest.mark.thorough
def test_a_head_and_a_mesh(folder):
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu"))
    options = {"format": {"lm_head.weight": "mxfp4", "*.q_proj.*": "mxfp8", "*": "mxfp4"}, "calibration": SAMPLE}
    sharded, whole = models.load(folder, mesh=mesh, cache_format="mxfp4", **options), models.load(folder, **options)
    assert whole.calibration_errors[-1].name == sharded.calibration_errors[-1].name == "lm_head"
    assert sharded.calibration_errors[-1].after == pytest.approx(whole.calibration_errors[-1].after, rel=0.2)
    whole.cache_format = "mxfp4"
    assert sharded.perplexity(OTHER) == pytest.approx(whole.perplexity(OTHER), rel=0.05)


def test_a_long_text_gives_rows_from_all_of_it_and_rows_are_used_whole():
    decoder = tiny_models.model("llama", changes={"vocab_size": 8192, "num_hidden_layers": 1}).decoder
    rows = Samples.of(range(8 * 511 + 1), None, 2048).rows(decoder)
    assert [(row[0], len(row)) for row in rows] == [(start * 511, 512) for start in (0, 2, 4, 6)]
    np.testing.assert_array_equal(Samples.of(SAMPLE, None, 64).rows(decoder), SAMPLE)
    assert [len(row) for row in Samples.of([[1] * 30, [2] * 40], None, 2048).rows(decoder)] == [70]


def test_bad_samples_are_refused(folder):
    for data, error, message in (
        ("sample.txt", ValueError, "has 10 tokens"),
        ([], ValueError, "has 0 tokens"),
        (folder / "sample.txt", TypeError, "must be a text"),
        (SAMPLE + 1000, ValueError, "outside the model's vocabulary"),
        (np.ones((1, 600), int), ValueError, "past the model's context"),
    ):
        with pytest.raises(error, match=message):
            models.load(folder, calibration=data)
    with pytest.raises(ValueError, match="must be token ids"):
        tiny_models.model("llama", calibration=TEXT)


def test_the_first_pattern_that_matches_gives_the_format(folder):
    chosen = formats(models.load(folder, format={"*.0.*": None, "*.down_proj.*": "fp8_row", "*.mlp.*": "mxfp4"}))
    names = (f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down"))
    assert chosen == dict(zip(names, ("mxfp4", "mxfp4", "fp8_row"), strict=True))
    with pytest.raises(ValueError, match="'down_proj' matches no tensor"):
        models.load(folder, format={"down_proj": "fp8_row"})


@pytest.mark.slow
def test_a_layers_cost_is_that_of_a_model_in_which_it_alone_is_quantized(tmp_path):
    def load(format=None):
        return models.load(tmp_path, format=format, dtype=jnp.float32)

    tiny_models.write(tmp_path, "qwen3_moe")
    ranked = load("mxfp4").rank_layers(OTHER[0], against=(original := load()))
    assert [cost for _, cost in ranked] == sorted((cost for _, cost in ranked), reverse=True)
    assert len(ranked) == 7
    patterns, cost = next(each for each in ranked if "experts" in each[0][0])
    alone = load(dict.fromkeys(patterns, "mxfp4"))
    # Scoring predicts nothing from a row's last token.
    assert cost == pytest.approx(alone.score([[*OTHER[0], 0]], against=original)["kl_divergence"], rel=1e-2)
    with pytest.raises(ValueError, match="no quantized layer"):
        original.rank_layers(OTHER[0], against=original)
    with pytest.raises(ValueError, match="other layers"):
        alone.rank_layers(OTHER[0], against=tiny_models.model("llama"))
