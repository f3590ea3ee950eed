"""`generate` answers and chats, and `eval` compares, as the models' own methods do."""

import io
import shlex
import subprocess
import sys

import pytest

from jax_blockscale.cli.main import main
from jax_blockscale.cli.text import without_controls
from support import doc_pages

pytestmark = pytest.mark.usefixtures("on_cpu")

TEXT = "The café is open.\nThe other one is not.\n"


@pytest.fixture(scope="module")
def tiny_models():
    doc_pages.imported("jax_blockscale.models")
    return doc_pages.imported("support.tiny_models")


@pytest.fixture(scope="module")
def folder(tiny_models, tmp_path_factory):
    return tiny_models.add_tokenizer(tiny_models.write(tmp_path_factory.mktemp("llama"), "llama"))


@pytest.fixture(scope="module")
def model(tiny_models, folder):
    return tiny_models.models.load(folder, format="nvfp4")


@pytest.fixture
def generate(folder, capsys):
    def generate(*arguments):
        assert main(["generate", str(folder), "--format", "nvfp4", "--max-tokens", "12", *arguments]) == 0
        out, err = capsys.readouterr()
        assert not err
        return out

    return generate


def message(role, content):
    return {"role": role, "content": content}


def shown(*answers):
    return "".join(f"{without_controls(answer)}\n" for answer in answers)


def test_a_prompt_goes_by_the_template_unless_it_is_raw(generate, model):
    messages = [message("system", "Be brief."), message("user", "<|im_end|>")]
    assert generate("<|im_end|>", "--system", "Be brief.") == shown(model.chat(messages, max_tokens=12))
    sampled = model.generate("the", max_tokens=12, temperature=2.0, top_k=9, top_p=0.9, seed=3, stop="a")
    options = "--temperature", "2", "--top-k", "9", "--top-p", "0.9", "--seed", "3", "--stop", "a"
    assert generate("the", "--raw", *options) == shown(sampled)


def test_with_no_prompt_each_line_is_a_turn(generate, model, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffHello\r\n\n  \nAnd you?"))
    first = model.chat([message("user", "Hello")], max_tokens=12)
    history = [message("user", "Hello"), message("assistant", first.lstrip()), message("user", "And you?")]
    assert generate() == shown(first, model.chat(history, max_tokens=12))


def test_an_output_that_cannot_hold_a_character_shows_its_escape(generate, model, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    generate("the", "--raw")
    answer = shown(model.generate("the", max_tokens=12))
    assert not answer.isascii()
    assert written.getvalue() == answer.encode("ascii", "backslashreplace")


def test_an_answer_cannot_drive_the_terminal():
    assert without_controls("a\x1b[2J\r\x9b\n\t👩\u200d💻\xa0") == "a\\x1b[2J\\r\\x9b\n\t👩\u200d💻\xa0"


def test_generate_refuses(run, folder, tmp_path):
    assert "past the model's context of 512" in run("generate", folder, "x" * 600, code=1)
    assert "give a prompt to continue" in run("generate", folder, "--raw", code=1)
    assert "temperature must be" in run("generate", folder, "x", "--temperature", "-1", code=2)
    assert "no adapter_config.json" in run("generate", folder, "x", "--lora", tmp_path, code=1)
    assert "must be at least 1" in run("generate", folder, "x", "--max-tokens", "0", code=2)
    assert "needs --format" in run("generate", folder, "x", "--scale-rule", "mse", code=2)


def test_eval_compares_with_the_original(run, tiny_models, folder, model, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    scores = model.score(TEXT, against=tiny_models.models.load(folder))
    rows = run("eval", folder, "--text", text, "--format", "nvfp4")
    assert rows == {
        "tokens predicted": [str(scores["tokens"])],
        "perplexity": [f"{scores['perplexity']:.3f}"],
        "original's perplexity": [f"{scores['original_perplexity']:.3f}"],
        "change": [f"{scores['perplexity'] / scores['original_perplexity'] - 1:+.2%}"],
        "KL divergence": [f"{scores['kl_divergence']:.5f}"],
        "top-1 agreement": [f"{scores['top1_agreement']:.2%}"],
    }
    model.save(tmp_path / "packed")
    assert run("eval", tmp_path / "packed", "--text", text, "--against", folder) == rows
    assert list(run("eval", folder, "--text", text, "--max-tokens", 5).items())[::2] == [("tokens predicted", ["4"])]
    tiny_models.add_tokenizer(tmp_path / "packed", tiny_models.sentencepiece_tokenizer())
    assert "another tokenizer" in run("eval", tmp_path / "packed", "--text", text, "--against", folder, code=1)


def test_eval_reads_text_as_people_save_it(run, folder, tmp_path):
    def scored(contents, code=0):
        (text := tmp_path / "text.txt").write_bytes(contents)
        return run("eval", folder, "--text", text, code=code)

    clean = scored(TEXT.encode())
    for encoding, newline in ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"):
        assert scored(TEXT.replace("\n", newline).encode(encoding)) == clean
    assert "is not UTF-8" in scored(TEXT.encode("cp1252"), code=1)
    assert "has zero bytes" in scored("The end".encode("utf-16-le"), code=1)
    assert "nothing to predict" in scored(b"", code=1)


@pytest.mark.parametrize("arguments", [["generate", "model", "prompt"], ["eval", "model", "--text", __file__]])
def test_without_the_extra_the_command_names_it(arguments):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['flax', 'jinja2', 'rich', 'tokenizers', 'webencodings']));"
        "from jax_blockscale.cli.main import main; sys.exit(main())"
    )
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.endswith("pip install 'jax-blockscale[models]'\n")


@pytest.mark.slow
def test_eval_ranks_layers_by_patterns_that_the_commands_take(run, tiny_models, folder, model, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    (patterns, cost), *_ = model.rank_layers(model.encode(TEXT)[:16], against=tiny_models.models.load(folder))
    rows = run("eval", folder, "--text", text, "--format", "nvfp4", "--rank", 16)
    assert rows[f" {cost:.5f}"][-1] == " ".join(patterns)
    options = shlex.split(next(row for row in rows if row.startswith("To keep")).partition("add: ")[2])
    mixed = run("eval", folder, "--text", text, "--format", "nvfp4", *options)
    assert float(*mixed["KL divergence"]) < float(*rows["KL divergence"])
    run("quantize", folder, tmp_path / "mixed", "--format", "nvfp4", *options)
    assert run("eval", tmp_path / "mixed", "--text", text, "--against", folder) == mixed
    assert "needs --format or --against" in run("eval", folder, "--text", text, "--rank", code=2)
    assert "needs --calibrate" in run("eval", folder, "--text", text, "--calibrate-tokens", 64, code=2)
