"""The NNX layers: against float64, and under Flax's transformations."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from jax.sharding import NamedSharding

import jax_blockscale as jbs
import jax_blockscale.nnx as qnn
from jax_blockscale.array import storage
from support import doc_pages, meshes
from support.oracles import attention_oracle, oracle
from support.oracles.attention_oracle import normal

RANDOM = nnx.initializers.normal(1.0)
UNNAMED = {nnx.PARTITION_NAME: None}  # a stacked axis that is not sharded


def linear(format="mxfp4", seed=0, **options):
    return qnn.Linear(64, 64, format=format, bias_init=RANDOM, rngs=nnx.Rngs(seed), **options)


def weights(layer):
    return layer.kernel.get_value(), layer.bias[...]


def whole_numbers(key, shape, dtype):
    """An initializer whose values do not depend on what XLA fuses it with."""
    return jax.random.randint(key, shape, -99, 99).astype(dtype)


def assert_sharded(q, sharding):
    for leaf, own in zip(jax.tree.leaves(q), jax.tree.leaves(jbs.partition_specs(q, sharding)), strict=True):
        assert leaf.sharding.is_equivalent_to(own, leaf.ndim), (leaf.sharding, own)


class TestLinear:
    @pytest.mark.parametrize("format", ["mxfp4", "NVFP4", None])
    def test_it_is_flax_s_layer_with_the_kernel_quantized(self, rng, format):
        layer, x = linear(format), normal(rng, 2, 3, 64)
        stock = nnx.Linear(64, 64, bias_init=RANDOM, rngs=nnx.Rngs(0))
        kernel = stock.kernel[...] if format is None else jbs.quantize(stock.kernel[...], format, axis=0)
        y = nnx.jit(lambda layer, x: layer(x))(layer, x)
        assert y.dtype == stock(x).dtype == jnp.float32
        oracle.assert_product(y, x, kernel, stock.bias[...])
        assert isinstance(layer.kernel, nnx.Param if format is None else qnn.QuantizedParam)

    @pytest.mark.nvrtc
    def test_bias_and_both_epilogues_run_in_one_kernel_on_bfloat16(self, rng):
        layer, x = linear(epilogue=jax.nn.relu), normal(rng, 3, 64)
        assert storage.is_prepared(layer.kernel.get_value())
        layer.kernel.set_value(jbs.prepare(layer.kernel.get_value(), target="sm90"))
        (report,) = jbs.explain(lambda layer, x: layer(x, epilogue=lambda y: y + x), layer, x, target="sm90")
        assert {"bias", "max", "add"} <= set(report.fused)
        assert (report.config["x"], report.config["prepared"]) == ("bfloat16[3,64]", True)

    def test_a_call_s_epilogue_follows_the_layer_s(self, rng):
        layer, x = linear(epilogue=jax.nn.relu), normal(rng, 3, 64)
        product = oracle.Product(x, *weights(layer))
        product.exact = np.maximum(product.exact, 0) - 1
        product.assert_is(layer(x, epilogue=lambda y: y - 1))

    def test_dtypes(self, rng):
        x = normal(rng, 3, 64, dtype=jnp.float32)
        assert linear(dtype=jnp.bfloat16)(x).dtype == jnp.bfloat16
        assert linear(param_dtype=jnp.bfloat16)(x.astype(jnp.bfloat16)).dtype == jnp.bfloat16
        assert linear(dtype=jnp.bfloat16, preferred_element_type=jnp.float32)(x).dtype == jnp.float32

    def test_input_format(self, rng):
        layer, x = linear(input_format="mxfp8"), normal(rng, 3, 64)
        oracle.assert_product(layer(x), jbs.quantize(x, "mxfp8"), *weights(layer), is_tight=False)

    def test_from_weights_keeps_the_bytes(self, rng):
        kernel, bias, x = oracle.random_quantized(rng, "nvfp4", (64, 64)).T, normal(rng, 64), normal(rng, 3, 64)
        layer = qnn.Linear.from_weights(kernel, bias)
        oracle.assert_same_bytes(layer.kernel.get_value(), kernel)
        oracle.assert_product(layer(x), x, kernel, bias)

    def test_grad_and_optimizers_leave_the_kernel_alone(self, rng):
        layer, x = linear(), normal(rng, 3, 64, dtype=jnp.float32)
        kernel, bias = weights(layer)
        gradients, of_x = nnx.grad(lambda layer, x: layer(x).sum(), argnums=(0, 1))(layer, x)
        oracle.assert_product(of_x, np.ones((3, 64)), oracle.values(kernel).T)
        assert list(gradients) == ["bias"]
        nnx.Optimizer(layer, optax.sgd(1.0), wrt=nnx.Param).update(layer, gradients)
        np.testing.assert_allclose(layer.bias[...], bias - 3, atol=1e-6)
        oracle.assert_same_bytes(layer.kernel.get_value(), kernel)

    def test_weight_decay_on_a_state_s_floats_leaves_the_kernel_alone(self):
        layer = linear("nvfp4")
        (kernel, bias), state = weights(layer), nnx.state(layer)
        floats = jax.tree.map(lambda leaf: jnp.issubdtype(leaf.dtype, jnp.floating), state)
        optimizer = optax.masked(optax.adamw(1.0, weight_decay=0.5), floats)
        updates, _ = optimizer.update(jax.tree.map(jnp.zeros_like, state), optimizer.init(state), state)
        nnx.update(layer, optax.apply_updates(state, updates))
        np.testing.assert_array_equal(layer.bias[...], bias / 2)
        oracle.assert_same_bytes(layer.kernel.get_value(), kernel)

    def test_a_recipe_trains_as_matmul_does(self, rng):
        layer, x = linear(None, recipe="mxfp8"), normal(rng, 32, 64, dtype=jnp.float32)
        gradients = nnx.jit(nnx.grad(lambda layer: layer(x).sum()))(layer)
        rounded = jbs.quantize(x.T, "mxfp8")
        oracle.assert_product(
            gradients["kernel"][...], rounded, jbs.quantize(jnp.ones((32, 64)), "mxfp8", axis=0), is_tight=False
        )

    def test_a_stochastic_recipe_draws_a_new_key_each_step(self, rng):
        recipe = dataclasses.replace(jbs.Recipe.named("mxfp4"), hadamard=False)
        x = normal(rng, 32, 64, dtype=jnp.float32)
        step = nnx.jit(lambda layer: nnx.grad(lambda layer: (layer(x) * x).sum())(layer)["kernel"][...])
        layer, twin = linear(None, recipe=recipe), linear(None, recipe=recipe)
        first, second = step(layer), step(layer)
        assert (first != second).any()
        np.testing.assert_array_equal(step(twin), first)
        assert qnn.Linear(8, 8, recipe=recipe, rngs=nnx.Rngs(params=0, rounding=1)).rounding.tag == "rounding"

    def test_vmap_makes_a_stack_that_scan_runs(self, rng):
        stack = nnx.vmap(lambda key: linear(seed=key))(jax.random.split(jax.random.key(0), 2))
        x, (kernels, biases) = normal(rng, 3, 64), weights(stack)
        assert kernels.shape == (2, 64, 64)
        mapped = nnx.vmap(lambda layer: layer(x))(stack)
        oracle.assert_product(mapped, x, kernels, biases[:, None])
        scanned = nnx.scan(lambda layer, x: (x, layer(x)), in_axes=(0, nnx.Carry), out_axes=(nnx.Carry, 0))(stack, x)
        oracle.assert_product(scanned[1], x, kernels, biases[:, None])

    def test_lora_learns_on_a_frozen_kernel(self, rng):
        model, x = nnx.LoRA(64, 4, 64, base_module=linear(), rngs=nnx.Rngs(1)), normal(rng, 3, 64, dtype=jnp.float32)
        oracle.assert_product(model(x), x, *weights(model.base_module), is_tight=False)
        gradients = nnx.grad(lambda model: model(x).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
        assert set(gradients) == {"lora_a", "lora_b"}
        expected = (oracle.values(x) @ oracle.values(model.lora_a[...])).T @ np.ones((3, 64))
        np.testing.assert_allclose(gradients["lora_b"][...], expected, atol=0.01)

    @pytest.mark.parametrize(
        ("make", "error", "message"),
        [
            (lambda: linear(recipe="mxfp8"), ValueError, "leave format and input_format out"),
            (lambda: linear("fp4"), ValueError, "'fp4' is not a format"),
            (lambda: linear(epilogue=3), TypeError, "epilogue must be a function"),
            (lambda: linear(dot_general=jax.lax.dot_general), TypeError, "takes no dot_general"),
            (lambda: linear()(jnp.ones((3, 32))), ValueError, "K = 32"),
            (lambda: qnn.Linear.from_weights(weights(linear())[0].T), ValueError, "stored transposed"),
            (lambda: qnn.Linear.from_weights(weights(linear())[0], format="nvfp4"), ValueError, "mxfp4 already"),
            (lambda: qnn.Linear.from_weights(jnp.ones((4, 2)), jnp.ones(4)), ValueError, r"bias \[N\]"),
            (lambda: qnn.QuantizedParam(jnp.ones(2)), TypeError, "must be a QuantizedArray"),
        ],
    )
    def test_errors(self, make, error, message):
        with pytest.raises(error, match=message):
            make()


@pytest.mark.usefixtures("on_cpu")
class TestSharding:
    @staticmethod
    def make():
        # Each shard's 24 columns are less than a tile, and so are padded on their own.
        kernel_init = nnx.with_partitioning(
            RANDOM, ("embed", "mlp"), sharding_rules=(("embed", "data"), ("mlp", "model"))
        )
        return qnn.Linear(64, 96, format="nvfp4", kernel_init=kernel_init, rngs=nnx.Rngs(0))

    @pytest.mark.parametrize("wrap", [lambda make: make, nnx.jit], ids=["eager", "jit"])
    def test_annotations_describe_the_logical_shape(self, rng, mesh, wrap):
        x = normal(rng, 8, 64)
        with jax.set_mesh(mesh):
            layer = wrap(self.make)()
            y = nnx.jit(lambda layer: layer(x))(layer)
        kernel = layer.kernel.get_value()
        oracle.assert_product(y, x, kernel)
        wanted = jbs.partition_specs(kernel, NamedSharding(mesh, jax.P("data", "model")))
        for shardings in (wanted, nnx.get_named_sharding(nnx.state(layer), mesh)["kernel"]):
            for leaf, sharding in zip(jax.tree.leaves(kernel), jax.tree.leaves(shardings), strict=True):
                assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)

    def test_an_abstract_model_has_the_real_one_s_leaves(self, mesh):
        _, abstract = nnx.get_abstract_model(self.make, mesh)
        with jax.set_mesh(mesh):
            real = nnx.state(self.make())
        assert jax.tree.structure(abstract) == jax.tree.structure(real)
        for planned, leaf in zip(jax.tree.leaves(abstract), jax.tree.leaves(real), strict=True):
            assert (planned.shape, planned.dtype) == (leaf.shape, leaf.dtype)
            assert leaf.sharding.is_equivalent_to(planned.sharding, leaf.ndim)

    def test_quantize_model_keeps_a_model_sharded_by_heads(self, rng, mesh):
        x = normal(rng, 8, 64)
        with jax.set_mesh(mesh):
            stock = nnx.LinearGeneral(
                64, (4, 16), kernel_metadata={"out_sharding": (None, "model", None)}, rngs=nnx.Rngs(0)
            )
        layer = qnn.quantize_model(stock, "mxfp4")
        assert layer.kernel.out_sharding == (None, "model")
        with jax.set_mesh(mesh):
            y = nnx.jit(lambda layer: layer(x))(layer)
        assert y.sharding.is_equivalent_to(NamedSharding(mesh, jax.P(None, "model", None)), 3)
        oracle.assert_product(np.asarray(y).reshape(8, 64), x, layer.kernel.get_value())

    @pytest.mark.parametrize(
        ("make", "name"),
        [
            (functools.partial(qnn.Linear, 64, 96, kernel_metadata={"out_sharding": (None, "model")}), "kernel"),
            (functools.partial(qnn.Experts, 4, 64, 32, kernel_metadata={"out_sharding": ("model",)}), "gate_up"),
        ],
        ids=["linear", "experts"],
    )
    @pytest.mark.parametrize("stacked", [nnx.vmap, functools.partial(nnx.scan, in_axes=0, out_axes=0)])
    def test_a_stack_is_sharded_as_flax_s(self, mesh, make, name, stacked):
        def stack(format):
            layer = stacked(
                lambda key: make(format=format, kernel_init=whole_numbers, rngs=nnx.Rngs(key)),
                transform_metadata=UNNAMED,
            )
            return getattr(layer(jax.random.split(jax.random.key(0), 2)), name)

        with jax.set_mesh(mesh):
            plain, quantized = stack(None), stack("nvfp4")
        assert "model" in plain.sharding.spec[1:]
        assert_sharded(quantized.get_value(), plain.sharding)
        oracle.assert_same_bytes(quantized.get_value(), jbs.quantize(np.asarray(plain[...]), "nvfp4", axis=-2))

    @pytest.mark.parametrize("metadata", [UNNAMED, {}], ids=["annotated", "not annotated"])
    def test_stacked_projections_are_sharded_by_heads(self, mesh, metadata):
        def stack(layer, **options):
            options |= {
                "kernel_metadata": {"out_sharding": (None, "model", None)},
                "out_kernel_metadata": {"out_sharding": (None,)},
            }
            make = nnx.vmap(lambda key: layer(4, 64, rngs=nnx.Rngs(key), **options), transform_metadata=metadata)
            return make(jax.random.split(jax.random.key(0), 3))

        with jax.set_mesh(mesh):
            made = stack(qnn.MultiHeadAttention, format="mxfp4")
            converted = qnn.quantize_model(stack(nnx.MultiHeadAttention), "mxfp4", filter=nnx.PathContains("query"))
        for layer in made, converted:
            assert_sharded(layer.query.kernel.get_value(), NamedSharding(mesh, jax.P(None, None, "model")))

    def test_a_kernel_folds_and_unfolds_with_two_axes_sharded(self, mesh):
        metadata = {"out_sharding": ("data", None, "model", None)}
        with jax.set_mesh(mesh):
            stock = nnx.LinearGeneral((2, 32), (4, 2), axis=(-2, -1), kernel_metadata=metadata, rngs=nnx.Rngs(0))
            values = qnn.quantize_model(stock, "mxfp4").kernel[...]
        expected = jbs.quantize(np.asarray(stock.kernel[...]).reshape(64, 8), "mxfp4", axis=0)
        np.testing.assert_array_equal(values, oracle.values(expected).reshape(2, 32, 4, 2))

    def test_an_abstract_stack_keeps_the_shardings_of_its_types(self):
        with jax.set_mesh(mesh := meshes.make("explicit")):
            stack = nnx.eval_shape(lambda: nnx.vmap(lambda _: self.make())(jnp.arange(2)))
        assert_sharded(stack.kernel.get_value(), NamedSharding(mesh.abstract_mesh, jax.P(None, "data", "model")))

    @pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")  # its own uses of jax
    def test_orbax_restores_onto_another_mesh(self, rng, mesh, tmp_path):
        import orbax.checkpoint as ocp  # slow to import

        def make():
            head = nnx.LinearGeneral(96, (4, 8), kernel_metadata={"out_sharding": (None, "model")}, rngs=nnx.Rngs(0))
            return qnn.quantize_model(nnx.Sequential(self.make(), head), "mxfp4")

        other = jax.make_mesh((1, 2), mesh.axis_names, mesh.axis_types, devices=jax.devices("cpu")[4:6])
        with jax.set_mesh(mesh):
            saved = make()
        steps = {"jbs": jbs, "nnx": nnx, "qnn": qnn}
        exec(next(code for code in doc_pages.examples("docs/guide/flax.md") if "def restore" in code), steps)
        with ocp.StandardCheckpointer() as checkpointer:
            steps["save"](checkpointer, tmp_path / "model", saved)
            checkpointer.wait_until_finished()
            model = steps["restore"](checkpointer, tmp_path / "model", make, other)

        assert jax.tree.structure(nnx.state(model)) == jax.tree.structure(nnx.get_abstract_model(make, other)[1])
        for layer, old, spec in zip(model.layers, saved.layers, [("data", "model"), (None, "model")], strict=True):
            assert_sharded(layer.kernel.get_value(), NamedSharding(other, jax.P(*spec)))
            oracle.assert_same_bytes(layer.kernel.get_value(), old.kernel.get_value())
        x = normal(rng, 8, 64)
        with jax.set_mesh(other):
            y = nnx.jit(lambda layer: layer(x))(model.layers[0])
        oracle.assert_product(y, x, saved.layers[0].kernel.get_value())


def test_flax_s_serialization_stores_a_state_with_a_cache(rng):
    def make(seed, capacity=8):
        layer = qnn.MultiHeadAttention(2, 64, format="mxfp4", cache_format="nvfp4", decode=True, rngs=nnx.Rngs(seed))
        layer.init_cache((1, capacity, 64))
        return layer

    def pure(layer):
        return nnx.to_pure_dict(nnx.state(layer))

    layer = make(0)
    nnx.jit(lambda layer: layer(normal(rng, 1, 3, 64)))(layer)
    stored = serialization.to_bytes(pure(layer))
    jax.tree.map(np.testing.assert_array_equal, serialization.from_bytes(pure(make(1)), stored), pure(layer))
    with pytest.raises(ValueError, match="/cache"):
        serialization.from_bytes(pure(make(1, capacity=256)), stored)


class TestExperts:
    IDS, SHARES = np.array([[0, 2], [1, 2], [2, 0]]), np.array([[0.5, 0.25], [1.0, 2.0], [0.75, -1.0]], np.float32)

    def expected(self, layer, x):
        variables = layer.gate_up, layer.gate_up_bias, layer.down, layer.down_bias
        gate_up, first, down, second = (oracle.values(variable.get_value())[self.IDS] for variable in variables)
        y = np.einsum("tk,tekh->teh", oracle.values(x), gate_up) + first
        hidden = y[..., ::2] / (1 + np.exp(-y[..., ::2])) * y[..., 1::2]
        return np.einsum("te,ten->tn", self.SHARES, np.einsum("teh,tehn->ten", hidden, down) + second)

    @pytest.mark.parametrize("format", ["mxfp4", None])
    def test_against_float64(self, rng, format):
        layer = qnn.Experts(3, 64, 32, 8, format=format, bias_init=RANDOM, precision="highest", rngs=nnx.Rngs(0))
        x = normal(rng, 3, 64, dtype=jnp.float32)
        y = nnx.jit(lambda layer: layer(x, self.IDS, self.SHARES, epilogue=lambda y: y + 1))(layer)
        np.testing.assert_allclose(y, self.expected(layer, x) + 1, atol=1e-3)
        assert len(nnx.state(layer, qnn.QuantizedParam)) == (2 if format else 0)

    def test_a_trained_layer_is_quantized_for_serving(self, rng):
        layer, x = qnn.Experts(3, 64, 32, 8, recipe="mxfp8", rngs=nnx.Rngs(0)), normal(rng, 3, 64, dtype=jnp.float32)
        gradients = nnx.eval_shape(nnx.grad(lambda layer: layer(x, self.IDS, self.SHARES).sum()), layer)
        assert set(gradients) == {"gate_up", "gate_up_bias", "down", "down_bias"}
        served = qnn.quantize_model(layer, "mxfp4")
        assert (served.recipe, served.format) == (None, "mxfp4")
        oracle.assert_same_bytes(served.down.get_value(), jbs.quantize(layer.down[...], "mxfp4", axis=1))

    def test_from_weights_quantizes_nothing_unasked(self):
        layer = qnn.Experts.from_weights(jbs.quantize(jnp.ones((3, 64, 64)), "mxfp4", axis=1), jnp.ones((3, 32, 8)))
        assert (type(layer.gate_up), type(layer.down)) == (qnn.QuantizedParam, nnx.Param)

    def test_from_weights_checks_its_shapes(self):
        with pytest.raises(ValueError, match=r"\[E, K, 2H\]"):
            qnn.Experts.from_weights(jnp.ones((2, 8, 4)), jnp.ones((2, 4, 8)))
        with pytest.raises(ValueError, match="or neither"):
            qnn.Experts.from_weights(jnp.ones((2, 8, 8)), jnp.ones((2, 4, 8)), jnp.ones((2, 8)))


def scaled_by_position(x, positions):
    return x * (1 + positions[..., None, None] / 8)


class TestMultiHeadAttention:
    @staticmethod
    def make(**options):
        layer = qnn.MultiHeadAttention(2, 64, num_kv_heads=1, bias_init=RANDOM, rngs=nnx.Rngs(0), **options)
        if layer.sinks is not None:
            layer.sinks[...] = jnp.array([1.0, -1.0])
        return layer

    @staticmethod
    def expected(layer, x, cache_format=None, **options):
        def project(projection, x):
            kernel, bias = map(oracle.values, weights(projection))
            return x @ kernel.reshape(64, -1) + bias.ravel()

        projections = layer.query, layer.key, layer.value
        query, key, value = (project(each, oracle.values(x)).reshape(*x.shape[:2], -1, 32) for each in projections)
        if layer.rotary is not None:
            query, key = (layer.rotary(each, np.arange(x.shape[1])) for each in (query, key))
        if cache_format is not None:
            key, value = (jbs.quantize(each.astype(np.float32), cache_format) for each in (key, value))
        return project(layer.out, attention_oracle.Attention.of(query, key, value, **options).out.reshape(x.shape))

    def test_plain_it_has_flax_s_parameters_and_result(self, rng):
        layer, x = self.make(precision="highest"), normal(rng, 2, 6, 64, dtype=jnp.float32)
        stock = nnx.MultiHeadAttention(2, 64, num_kv_heads=1, bias_init=RANDOM, rngs=nnx.Rngs(0))
        jax.tree.map(np.testing.assert_array_equal, nnx.state(layer), nnx.state(stock))
        y = nnx.jit(lambda layer: layer(x, mask=nnx.make_causal_mask(x[..., 0])))(layer)
        np.testing.assert_allclose(y, self.expected(layer, x, is_causal=True), atol=1e-4)

    def test_every_option_with_and_without_the_cache(self, rng, on_cpu):
        options = {"window": 3, "use_sinks": True, "logits_soft_cap": 2.0, "rotary": scaled_by_position}
        layer, x = self.make(format="nvfp4", cache_format="mxfp8", **options), normal(rng, 2, 6, 64, dtype=jnp.float32)
        expected = functools.partial(
            self.expected, layer, x, local_window_size=(2, 0), sinks=layer.sinks[...], logits_soft_cap=2.0
        )
        np.testing.assert_allclose(nnx.jit(lambda layer: layer(x))(layer), expected(), atol=1e-4)

        layer.init_cache((2, 5, 64))
        step = nnx.jit(lambda layer, x: layer(x, decode=True, epilogue=lambda y: y + x))
        decoded = np.concatenate([step(layer, x[:, start : start + 2]) for start in (0, 2, 4)], axis=1)
        np.testing.assert_allclose(decoded, expected("mxfp8") + x, atol=1e-4)
        assert (layer.cache.format, layer.cache.lengths.tolist()) == ("mxfp8_e4m3", [6, 6])

    def test_padded_prompts(self, rng):
        layer, x = self.make(format="mxfp4", decode=True), normal(rng, 2, 6, 64, dtype=jnp.float32)
        layer.init_cache((2, 8, 64))
        y = nnx.jit(lambda layer: layer(x, lengths=[6, 2]))(layer)
        lengths = {"query_seq_lengths": [6, 2], "key_value_seq_lengths": [6, 2]}
        np.testing.assert_allclose(y, self.expected(layer, x, is_causal=True, **lengths), atol=0.05)  # bfloat16 cache
        assert layer.cache.lengths.tolist() == [6, 2]

    def test_a_recipe_reaches_every_parameter(self):
        layer = self.make(recipe="nvfp4", use_sinks=True)
        gradients = nnx.eval_shape(nnx.grad(lambda layer: layer(jnp.ones((1, 16, 64))).sum()), layer)
        assert jax.tree.map(jnp.shape, gradients) == jax.tree.map(jnp.shape, nnx.state(layer, nnx.Param))
        assert layer.query.recipe == jbs.Recipe.named("nvfp4")

    @pytest.mark.parametrize(
        ("options", "arguments", "message"),
        [
            ({"decode": True}, {}, "call init_cache first"),
            ({"dropout_rate": 0.1}, {}, "never hold"),
            ({}, {"sow_weights": True}, "never hold"),
            ({}, {"input_positions": jnp.zeros((1, 2))}, "rotary function"),
            ({"window": 0}, {}, "window=0"),
        ],
    )
    def test_errors(self, options, arguments, message):
        with pytest.raises(ValueError, match=message):
            nnx.eval_shape(lambda: self.make(**options)(jnp.ones((1, 2, 64)), **arguments))


def test_flax_s_own_layers_take_our_functions(rng, on_cpu):  # on a GPU, Flax's attention ignores its precision
    def run(**options):
        layer = nnx.MultiHeadAttention(2, 32, decode=False, precision="highest", rngs=nnx.Rngs(0), **options)
        return nnx.jit(lambda layer: layer(x, is_causal=True))(layer)

    x = normal(rng, 1, 32, 32, dtype=jnp.float32)
    np.testing.assert_allclose(run(attention_fn=jbs.make_attention_fn()), run(), atol=1e-5)
    layer = nnx.Linear(32, 8, dot_general=jbs.make_dot_general("mxfp8"), rngs=nnx.Rngs(0))
    operands = jbs.quantize(x, "mxfp8"), jbs.quantize(layer.kernel[...], "mxfp8", axis=0)
    oracle.assert_product(layer(x), *operands, is_tight=False)
