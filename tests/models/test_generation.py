"""Generation gives the tokens that the whole sequence's logits call for, in any batch, from a few compiled shapes."""

import contextlib
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_blockscale as jbs
from jax_blockscale.models import buckets, generation
from jax_blockscale.models.sampling import NOT_FINITE, Sampler
from support import tiny_models
from support.tiny_models import CONFIGS, assert_is_greedy, prompts

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture(scope="module")
def model():
    with jax.default_device(jax.devices("cpu")[0]):
        return tiny_models.model("mistral")


@contextlib.contextmanager
def counting_compilations(stage="backend_compile_duration"):
    """Yields a list of the threads that compile."""

    def listen(event, duration, **_):
        compiled.extend([threading.current_thread()] * event.endswith(stage))

    compiled = []
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.thorough] * name.startswith(("llama", "qwen"))) for name in CONFIGS],
)
def test_uneven_prompts_each_go_on_as_they_would_alone(family):
    model, given = tiny_models.model(family), prompts(100, 1, 64)
    answers = model.generate(given, max_tokens=10)
    assert list(map(len, answers)) == [10] * 3
    assert_is_greedy(model, given, answers)


def test_a_ring_wraps_in_prefill_and_in_decoding(monkeypatch):
    monkeypatch.setattr(buckets, "_CHUNKS", (4,))
    model, given = tiny_models.model("qwen2"), prompts(30, 7)
    assert [(cache.window, cache.capacity) for cache in model.decoder.empty_caches(1, 512, 4, None)] == [
        (None, 512),
        (5, 9),
    ]
    assert_is_greedy(model, given, model.generate(given, max_tokens=13))


def test_a_latent_cache_holds_one_vector_a_token():
    cache, _ = tiny_models.model("deepseek_v3").decoder.empty_caches(1, 512, 64, None)
    assert (cache.latent, cache.kv_heads, cache.head_dim, cache.value_dim) == (True, 1, 64 + 16, 64)


def test_a_quantized_cache_only_rounds_the_keys_and_values(monkeypatch):
    def on_rounded(query, key, value, compute, attend=jbs.dot_product_attention, **options):
        return attend(query, jbs.fake_quantize(key, "mxfp8"), jbs.fake_quantize(value, "mxfp8"), **options)

    model, given = tiny_models.model("gpt_oss", cache_format="mxfp8"), prompts(20)
    answers, perplexity = model.generate(given, max_tokens=6), model.perplexity(given)
    monkeypatch.setattr(jbs, "dot_product_attention", on_rounded)
    model.set_attributes(compute="patched")  # so that `jit` traces its blocks anew
    assert_is_greedy(model, given, answers)
    losses = -np.take_along_axis(jax.nn.log_softmax(model(given)[0, :-1]), np.array(given).T[1:], axis=1)
    assert perplexity == pytest.approx(np.exp(losses.mean()), rel=1e-5)


def test_a_sequence_ends_at_an_end_token_at_its_limit_or_with_the_context(model):
    given = prompts(5, 509, 9)
    whole = model.generate(given, max_tokens=7)
    assert list(map(len, whole)) == [7, 3, 7]
    assert_is_greedy(model, given, whole)
    for limit in 0, 1, 5:
        assert model.generate(given, max_tokens=limit) == [answer[:limit] for answer in whole]
    ending = nnx.clone(model)
    ending.end_tokens = (whole[0][2], whole[2][0])
    assert ending.generate(given, max_tokens=7) == [whole[0][:2], whole[1], []]


def test_the_result_has_the_form_of_the_prompts(model):
    (answer,) = model.generate([[1, 2]], max_tokens=3)
    assert {type(token) for token in answer} == {int}
    assert model.generate([1, 2], max_tokens=3) == list(model.stream([1, 2], max_tokens=3)) == answer
    assert (
        model.generate(np.array([[1, 2]]), max_tokens=3)
        == model.generate(jnp.array([[1, 2]]), max_tokens=3)
        == [answer]
    )
    assert model.generate([]) == []
    assert model.generate([1, 2], max_tokens=jnp.int32(3), temperature=jnp.float32(0), stop=None) == answer


def test_new_lengths_and_settings_compile_nothing(model):
    model.generate(prompts(3), max_tokens=2, temperature=1.0, top_k=3, top_p=0.9)
    with counting_compilations() as compiled:
        for length in 1, 17, 64, 65, 128:
            model.generate(
                prompts(length), max_tokens=length + 1, temperature=length, top_k=length, top_p=0.5, seed=length
            )
    assert not compiled
    assert len({buckets.Buckets.of(1, length, length + 256) for length in range(1, 8192 - 256)}) == 7


def test_decoding_is_lowered_once_beside_prefill():
    with jax.default_device(None):  # which the other thread would not inherit
        model = tiny_models.model("llama", changes={"vocab_size": 7})
        model.generate([1], max_tokens=1)
        with counting_compilations("jaxpr_to_mlir_module_duration") as threads:
            model.generate([1], max_tokens=9)
    assert [thread is threading.current_thread() for thread in threads] == [False]


def test_the_device_has_the_next_call_before_the_host_reads_one(model, monkeypatch):
    calls, steps = [], generation._steps
    model.generate([1], max_tokens=2)
    monkeypatch.setattr(generation, "_steps", lambda *arguments: calls.append(1) or steps(*arguments))
    made = [len(calls) for _ in model.stream([1], max_tokens=13)]
    assert made == [1, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3]


def test_batches_are_bounded_and_hold_sequences_of_like_length():
    assert list(map(len, buckets.batches([300] * 130 + [5000] + [20]))) == [64, 64, 3, 1]
    assert buckets.Buckets.of(33, 5000, 5100) == (64, 256, 256, 8192)


def test_samples_follow_from_the_seed_and_the_place_in_the_list(model, monkeypatch):
    sample = functools.partial(model.generate, [[1, 2]] * 3, max_tokens=8, temperature=1.0)
    first = sample()
    assert first == sample() != sample(seed=1)
    assert len(set(map(tuple, first))) == 3
    monkeypatch.setattr(buckets, "MAX_BATCH", 1)
    assert sample() == first
    assert sample(temperature=1e-44) == sample(top_k=1, top_p=0.5) == sample(temperature=0)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "kept"),
    [
        (1, None, None, 5),
        (2, 3, None, 3),
        (1, 9, 1, 5),
        (1, None, 0.6, 2),
        (1, None, 1e-50, 1),
        (1, 3, 0.8, 2),
        (0.5, None, 0.55, 1),
    ],
)
def test_samples_have_the_distribution_that_is_asked_for(temperature, top_k, top_p, kept):
    probabilities, count = np.array([0.1, 0.4, 0.05, 0.3, 0.15]), 20000
    expected = np.where(probabilities >= np.sort(probabilities)[-kept], probabilities ** (1 / temperature), 0)
    expected /= expected.sum()
    sampler = Sampler.checked(temperature, top_k, top_p, 0).for_prompts(np.arange(count) % 100)
    logits = np.tile(np.log(probabilities, dtype=np.float32), (count, 1))
    found = np.bincount(jax.jit(Sampler.choose)(sampler, logits, np.arange(count) // 100), minlength=5) / count
    assert (np.abs(found - expected) <= 4 * np.sqrt(expected * (1 - expected) / count)).all()


@pytest.mark.parametrize("sampler", [Sampler(), Sampler.checked(1.0, 2, 0.5, 0).for_prompts(range(3))])
def test_logits_that_are_not_finite_give_no_token(sampler):
    logits = np.array([[9, np.nan, 0], [0, np.inf, 0], [0, -np.inf, 99]], np.float32)
    assert jax.jit(Sampler.choose)(sampler, logits, np.zeros(3, int)).tolist() == [NOT_FINITE, NOT_FINITE, 2]


def test_a_model_with_nan_raises(model):
    broken = nnx.clone(model)
    broken.decoder.norm.gain[...] *= jnp.nan
    for call in broken.generate, broken.perplexity:
        with pytest.raises(FloatingPointError, match="not finite"):
            call([1, 2])


def test_a_traced_id_that_is_out_of_range_gives_nan(model):
    logits = nnx.jit(lambda model, tokens: model(tokens))(model, np.array([[1], [-1], [320]]))
    assert np.isnan(logits).all(axis=(1, 2)).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate([[1], [0] * 513]), "513 tokens are past the model's context of 512"),
        (lambda model: model.stream([0] * 512), "512 tokens leave no room in"),
        (lambda model: model(np.zeros((1, 513), int)), "past the model's context"),
        (lambda model: model.perplexity([[0] * 513]), "past the model's context"),
        (lambda model: model.generate([[1], []]), "at least one token"),
        (lambda model: model.generate([[320]]), "id 320 is outside the model's vocabulary of 320"),
        (lambda model: model.generate([[2**32 + 1]]), "outside the model's vocabulary"),
        (lambda model: model([[-1]]), "id -1 is outside"),
        (lambda model: model([1, 2]), r"shape \[batch, tokens\]"),
        (lambda model: model([[1, 2], [3]]), "pad them on the right"),
        (lambda model: model.score([1, 2], against="folder"), "must be a Model"),
        (lambda model: model.generate([1], temperature="hot"), "temperature must be"),
        (lambda model: model.generate([[1.0]]), "list of integers"),
        (lambda model: model.generate(b"bytes"), "a string or a list"),
        (lambda model: model.generate("text"), "no tokenizer.json"),
        (lambda model: model.generate([1], stop="."), "no tokenizer.json"),
        (lambda model: model.generate([1], stop=[""]), "not empty"),
        (lambda model: model.stream([[1], [2]]), "stream takes one"),
        (lambda model: model.chat("text"), "messages must be like"),
        (lambda model: model.generate([1], max_tokens=-1), "max_tokens must be"),
        (lambda model: model.generate([1], temperature=float("nan")), "temperature must be"),
        (lambda model: model.generate([1], top_k=0), "top_k must be"),
        (lambda model: model.generate([1], top_p=0), "top_p must be"),
        (lambda model: model.generate([1], seed=-1), "seed must be"),
        (lambda model: model.perplexity([1]), "nothing to predict"),
    ],
)
def test_wrong_arguments(model, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(model)
