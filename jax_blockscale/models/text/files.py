"""Reads a checkpoint's tokenizer, its special tokens and its chat templates."""

from pathlib import Path
from typing import Any

import tokenizers

from jax_blockscale.models.settings import Settings
from jax_blockscale.models.text.tokenizer import Tokenizer

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """Returns the tokenizer in a folder, or None if that has no tokenizer.json."""
    if not (path := folder / "tokenizer.json").exists():
        return None
    try:
        backend = tokenizers.Tokenizer.from_str(_text_of(path))
    except Exception as error:  # the library has no class of its own
        raise ValueError(f"{path} is not a tokenizer: {error}") from error
    # Training scripts often save these settings, which would change a prompt without a word.
    backend.no_truncation()
    backend.no_padding()

    config = Settings.read(folder / "tokenizer_config.json")
    config = config.with_defaults(**Settings.read(folder / "special_tokens_map.json").values)
    named = {key: _content(value) for key, value in config.values.items() if key.endswith("_token")}
    named = {key: token for key, token in named.items() if isinstance(token, str)}
    _add_configured_tokens(backend, config, list(named.values()))
    return Tokenizer(backend, _templates(folder, config), named)


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: Settings, named: list[str]) -> None:
    """Adds the tokens that only the config has, and makes special those that only it calls so, as transformers does."""
    listed, special = config.section("added_tokens_decoder"), set(named)
    known = backend.get_added_tokens_decoder()
    for id in sorted(map(int, listed.values)):
        token = listed.section(str(id))
        content, flags = str(token.get("content")), {flag: token.flag(flag) for flag in _FLAGS}
        special |= {content} if flags["special"] else set()
        if id not in known:
            backend.add_tokens([tokenizers.AddedToken(content, **flags)])
            if backend.token_to_id(content) != id:
                listed.refuse(str(id), f"tokenizer.json gives that the id {backend.token_to_id(content)}")
    for key in "additional_special_tokens", "extra_special_tokens":
        tokens = config.get(key, [])
        special |= set(map(_content, tokens.values() if isinstance(tokens, dict) else tokens))
    added = backend.get_added_tokens_decoder().values()
    backend.add_special_tokens([token for token in added if token.content in special and not token.special])


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _templates(folder: Path, config: Settings) -> dict[str, str]:
    """Returns the chat templates by name. Most checkpoints have only "default"."""
    if (path := folder / "chat_template.jinja").exists():
        others = sorted(folder.glob("additional_chat_templates/*.jinja"))
        return {each.stem: _text_of(each) for each in others} | {"default": _text_of(path)}
    settings = config if config.get("chat_template") else Settings.read(folder / "chat_template.json")
    listed = settings.get("chat_template", [])
    listed = [{"name": "default", "template": listed}] if isinstance(listed, str) else listed
    if not (
        isinstance(listed, list) and all(isinstance(x, dict) and isinstance(x.get("template"), str) for x in listed)
    ):
        settings.refuse("chat_template", "it must be a string, or a list of templates with names")
    return {each.get("name"): each["template"] for each in listed}


def _text_of(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from error
