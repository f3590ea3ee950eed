"""Arrays that are views of their matrices keep their bytes and their view, wherever they are stored."""

import copy
import json
import pickle
import pickletools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax import serialization

import jax_blockscale as jbs
import jax_blockscale.serialization
from jax_blockscale.cli.main import main
from support import checkpoint_files
from support.generators.random_views import PATTERNS, assert_same, assert_values, viewed
from support.oracles import oracle
from support.paths import FIXTURES

VERSION_2 = FIXTURES / "checkpoints" / "version_2"

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")  # its own uses of jax


@pytest.fixture(scope="module")
def arrays():
    rng, formats = np.random.default_rng(0), [*oracle.FORMATS, "nvfp4"]
    arrays = {name: viewed(rng, format, PATTERNS[name])[0] for name, format in zip(PATTERNS, formats, strict=True)}
    empty = viewed(rng, "nvfp4", PATTERNS["heads"], S=0)[0]
    vector = jax.tree.map(lambda leaf: leaf[0], viewed(rng, "mxfp4", "D HS -> D H S")[0])  # as `scan` makes it
    return arrays | {"empty": empty, "vector": vector}


def assert_all_same(got, expected):
    assert got.keys() == expected.keys()
    for name, q in expected.items():
        assert_same(got[name], q)


def metadata(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


@pytest.mark.parametrize("read", [jbs.load, lambda folder: pickle.loads((folder / "arrays.pickle").read_bytes())])
def test_what_was_stored_opens_whole(read):
    expected, arrays = np.load(VERSION_2 / "expected.npz"), read(VERSION_2)
    axes = {"heads": -3, "output": (-3, -2), "stacked inside": -3, "blocked in reverse": (-2, -3), "spanning": -2}
    assert {name: q.axis for name, q in arrays.items()} == axes | {"matrix": -2}
    for name, q in arrays.items():
        assert_values(q, expected[name])


def test_pickles_and_copies(arrays):
    assert_all_same(pickle.loads(pickle.dumps(arrays)), arrays)
    assert_all_same(copy.deepcopy(arrays), arrays)
    assert_same(copy.copy(arrays["heads"]), arrays["heads"])
    assert_same(pickle.loads(pickle.dumps(jbs.prepare(arrays["heads"]))), arrays["heads"])
    words = [word for _, word, _ in pickletools.genops(pickle.dumps(arrays)) if "jax_blockscale" in str(word)]
    assert words == ["jax_blockscale"]


def test_save_and_load(tmp_path, arrays):
    jbs.save(tmp_path, arrays | {"heads": jbs.prepare(arrays["heads"])})
    assert_all_same(jbs.load(tmp_path), arrays)


def test_only_a_file_with_a_view_is_version_2(tmp_path, rng, arrays):
    jbs.save(
        tmp_path, {"a": oracle.random_quantized(rng, "mxfp4", (64, 8), -2), "b": arrays["heads"]}, max_shard_size=1
    )
    first, second = map(metadata, sorted(tmp_path.glob("*.safetensors")))
    assert (first["jax_blockscale.version"], second["jax_blockscale.version"]) == ("1", "2")
    assert "view" not in first["jax_blockscale.quantized"]


@pytest.mark.parametrize(
    ("format", "name", "pattern"),
    [
        ("mxfp4", "experts.down_proj", "E F D -> F E D"),
        ("mxfp8_e4m3", "up.weight", "E F D -> EF D"),
        ("fp8_128x128", "up.weight", "HS D -> SH D"),
    ],
)
def test_a_view_is_never_written_for_other_tools(tmp_path, rng, format, name, pattern):
    q, _ = viewed(rng, format, pattern, D=128)
    assert q.axis == -1
    jbs.save(tmp_path, {name: q})
    assert checkpoint_files.config(tmp_path)["quantization_config"] == {"quant_method": "jax_blockscale"}
    assert checkpoint_files.read(tmp_path).keys() == {f"{name}_data", f"{name}_scales"}


@pytest.mark.parametrize(
    "view",
    [
        "heads",
        [],
        [[-1, 1, 40]],
        [[[-1, 1, 40]], [[-2, 8, 3]]],
        [[[-1, 1, 40]], [[-2, 1, 3]], [[-2, 1, 8]]],
        [[[-1, 1, 40]], [[-2, 8, 4]], [[-2, 1, 8]]],
        [[[-1, 1, 40]], [[-2, 8, -1]], [[-2, 1, 8]]],
        [[[-1, 1, 40]], [[-3, 8, 3]], [[-2, 1, 8]]],
        [[[-1, 1, 40.0]], [[-2, 8, 3]], [[-2, 1, 8]]],
    ],
    ids=str,
)
def test_a_damaged_view_is_refused(tmp_path, arrays, view):
    def damage(header):
        records = json.loads(header["__metadata__"]["jax_blockscale.quantized"])
        header["__metadata__"]["jax_blockscale.quantized"] = json.dumps({"w": records["w"] | {"view": view}})

    jbs.save(tmp_path, {"w": arrays["heads"]})
    checkpoint_files.edit_header(tmp_path / "model.safetensors", damage)
    checkpoint_files.assert_refused(tmp_path, "w: the view .* is damaged")


@pytest.mark.parametrize("spec", [jax.P("data", "model"), jax.P(None, "data", "model")], ids=str)
def test_load_shards_the_arrays_own_axes(tmp_path, rng, mesh, spec):
    q, values = viewed(rng, "nvfp4", PATTERNS["heads"], D=64, H=4)
    sharding = jax.NamedSharding(mesh, spec)
    jbs.save(tmp_path, {"w": q})
    loaded = jbs.load(tmp_path, shardings=lambda name, shape: sharding if shape == q.shape else None)["w"]
    placed = jbs.device_put(q, sharding)
    assert_values(loaded, values)
    assert_same(loaded, placed)
    assert [leaf.sharding for leaf in jax.tree.leaves(loaded)] == [leaf.sharding for leaf in jax.tree.leaves(placed)]


def test_the_command_inspects_and_requantizes(tmp_path, capsys):
    x = np.random.default_rng(0).standard_normal((2, 32, 3, 8), np.float32)
    jbs.save(tmp_path / "in", {"q.weight": (q := jbs.quantize(x, "mxfp8", axis=1))})
    assert main(["inspect", str(tmp_path / "in")]) == 0
    assert "2 x 32 x 3 x 8" in capsys.readouterr().out
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), "--format", "nvfp4", "--include", "*"]) == 0
    assert_same(
        jbs.load(tmp_path / "out")["q.weight"], jbs.quantize(jbs.dequantize(q), "nvfp4", axis=1, scale_rule="mse")
    )


def test_flax_serialization(rng, arrays):
    target = jax.tree.map(np.zeros_like, arrays)
    assert_all_same(serialization.from_bytes(target, serialization.to_bytes(arrays)), arrays)

    q, values = viewed(rng, "mxfp4", "HS D -> D H S")
    for pattern in ("H S D -> D H S", "SH D -> D H S"):
        other = jbs.prepare(viewed(rng, "mxfp4", pattern)[0])
        restored = serialization.from_bytes(other, serialization.to_bytes(q))
        assert jax.tree.structure(restored) == jax.tree.structure(other)
        assert_values(restored, values)
    with pytest.raises(ValueError, match="cannot be restored into"):
        serialization.from_bytes(viewed(rng, "mxfp4", "D HS -> D H S")[0], serialization.to_bytes(q))


@pytest.mark.parametrize("form", [jbs.unprepare, jbs.prepare])
def test_export(rng, on_cpu, form):
    q, values = viewed(rng, "mxfp4", PATTERNS["layers of heads"])
    q = form(q)
    function = jax.jit(lambda q: (q[1], jbs.dequantize(q, jnp.float32)))
    exported = jax.export.export(function, disabled_checks=jbs.export_checks())(q)
    layer, expanded = jax.export.deserialize(exported.serialize()).call(q)
    assert_values(layer, values[1])
    assert_values(expanded, values)


@pytest.mark.slow
@pytest.mark.parametrize("form", [jbs.unprepare, lambda tree: tree], ids=["packed", "prepared"])
def test_orbax(tmp_path, rng, on_cpu, mesh, form):
    import orbax.checkpoint as ocp  # slow to import

    def placed(pattern, spec):
        q, values = viewed(rng, "nvfp4", pattern, D=64, H=4)
        return jbs.prepare(jbs.device_put(q, jax.NamedSharding(mesh, spec))), values

    def abstract(tree):
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding), tree)

    q, values = placed("HS D -> D H S", jax.P(None, "model"))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", saved := form({"w": q}))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", form(abstract({"w": q})))["w"]
        assert_values(restored, values)
        assert_same(restored, saved["w"])
        assert jax.tree.leaves(restored)[0].sharding.spec[0] == "model"

        # This array has the same shape and the same leaves, but its rows are in another order.
        other, _ = placed("SH D -> D H S", jax.P(None, None, "model"))
        with pytest.raises(ValueError, match="order_2_1_0"):
            checkpointer.restore(tmp_path / "saved", form(abstract({"w": other})))
