"""Renders a checkpoint's chat template in Jinja's sandbox, and keeps track of which text came from the messages."""

import datetime
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

Message = Mapping[str, Any]

_STAND_INS = range(0x20000, 0x2A6E0)  # rare ideographs, which `repr`, `trim` and changes of case all leave alone
_REASONING = re.compile("(</?think>)")


class Rendered(NamedTuple):
    """`Rendered` holds a chat as text, and the same text in which only the template's own control tokens are whole."""

    text: str
    masked: str


def render(
    source: str,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    named_tokens: Mapping[str, str],
    control_tokens: Collection[str],
) -> Rendered:
    """Renders a chat that ends where the assistant's reply begins.

    In the messages and the variables, every character that could begin a control token is first swapped for one that
    the text does not have. That holds however the template cuts or joins them.
    """
    _check(messages)
    present = set(source) | set(repr((messages, variables)))
    unused = (code for code in _STAND_INS if chr(code) not in present)
    mask = dict(zip(sorted({ord(token[0]) for token in control_tokens}), unused, strict=False))
    unmask = {code: original for original, code in mask.items()}
    if any(ord(token[0]) not in mask for token in control_tokens):
        raise ValueError("the messages hold so many rare characters that none is left to tell them from the template")

    def masked(message: Message) -> Message:
        own = {**_translated(message, mask), "role": message["role"]}
        if message["role"] == "assistant" and isinstance(content := message.get("content"), str):
            # A template looks for these tags, to drop the reasoning of earlier turns.
            parts = zip(_REASONING.split(content), itertools.cycle((mask, {})))
            own["content"] = "".join(part.translate(table) for part, table in parts)
        return own

    def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
        return json.dumps(_translated(value, unmask), ensure_ascii=ensure_ascii, indent=indent, **options).translate(
            mask
        )

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=_raise, strftime_now=datetime.datetime.now().strftime)
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **named_tokens}
    try:
        text = environment.from_string(source).render(
            defaults | _translated(variables, mask), messages=list(map(masked, messages))
        )
    except Exception as error:  # a template may raise whatever Python can
        raise ValueError(f"the chat template failed: {str(error).translate(unmask)}") from error
    return Rendered(text.translate(unmask), text)


def _check(messages: Sequence[Message]) -> None:
    if not messages:
        raise ValueError("a chat needs at least one message")
    for message in messages:
        if not (isinstance(message, Mapping) and message.keys() & {"content", "tool_calls"}):
            raise TypeError(f'a message is like {{"role": "user", "content": "Hello"}}, not {message!r:.80}')
        if not (isinstance(role := message.get("role"), str) and re.fullmatch(r"[\w-]+", role)):
            raise ValueError(f'a message\'s role is one word, such as "user", not {role!r:.80}')


def _translated(value: Any, table: Mapping[int, int]) -> Any:
    """Translates every string in a tree of JSON values. Other objects could print anything, and are refused."""
    if isinstance(value, str):
        return value.translate(table)
    if isinstance(value, Mapping):
        return {_translated(key, table): _translated(each, table) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_translated(each, table) for each in value]
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError(f"a chat holds only strings, numbers, lists and dicts, not {type(value).__name__}")


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _Generation(jinja2.ext.Extension):
    """`_Generation` passes over the tag with which some templates mark the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))
