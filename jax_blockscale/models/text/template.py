"""Renders a checkpoint's chat template in Jinja's sandbox, and keeps track of which text came from the messages."""

import datetime
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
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

    The messages and the variables are masked first, so that they hold no control token however the template cuts or
    joins them.
    """
    _check(messages, variables)
    mask = _Mask(control_tokens, present=set(source) | set(repr((messages, variables))))

    def masked(message: Message) -> Message:
        own = {key: value for key, value in _mapped(mask.hide, message).items() if value is not None}
        if message["role"] == "assistant" and isinstance(content := message.get("content"), str):
            # A template looks for these tags, to drop the reasoning of earlier turns.
            own["content"] = "".join(x if _REASONING.fullmatch(x) else mask.hide(x) for x in _REASONING.split(content))
        return own

    def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
        return mask.hide(json.dumps(_mapped(mask.show, value), ensure_ascii=ensure_ascii, indent=indent, **options))

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=_raise, strftime_now=datetime.datetime.now().strftime)
    defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **named_tokens}
    try:
        text = environment.from_string(source).render(
            defaults | _mapped(mask.hide, variables), messages=list(map(masked, messages))
        )
    except Exception as error:  # a template may raise whatever Python can
        raise ValueError(f"the chat template failed: {mask.show(str(error))}") from error
    return Rendered(mask.show(text), text)


class _Mask:
    """A `_Mask` swaps each character that could begin a control token for one that is not `present` in the chat.

    A letter is swapped only where a whole token follows, since a template compares words such as "content" and "text".
    """

    def __init__(self, tokens: Collection[str], present: Collection[str]) -> None:
        firsts = sorted({token[0] for token in tokens})
        self._stand_ins = dict(zip(firsts, (c for c in map(chr, _STAND_INS) if c not in present), strict=False))
        if len(self._stand_ins) < len(firsts):
            raise ValueError("the messages have so many rare characters that none is left to mask them with")
        words = [token for token in tokens if token[0].isalnum()]
        signs = [first for first in firsts if not first.isalnum()]
        self._hidden = re.compile(f"(?={'|'.join(map(re.escape, [*signs, *words])) or '(?!)'}).", re.DOTALL)
        self._originals = {ord(stand_in): first for first, stand_in in self._stand_ins.items()}

    def hide(self, text: str) -> str:
        return self._hidden.sub(lambda match: self._stand_ins[match[0]], text)

    def show(self, text: str) -> str:
        return text.translate(self._originals)


def _check(messages: Sequence[Message], variables: Mapping[str, Any]) -> None:
    if variables.get("continue_final_message"):
        raise ValueError(
            "continue_final_message is not applied; encode the chat, add the ids to continue, and generate"
        )
    if not messages:
        raise ValueError("a chat needs at least one message")
    for message in messages:
        if not (isinstance(message, Mapping) and message.keys() & {"content", "tool_calls"}):
            raise TypeError(f'a message is like {{"role": "user", "content": "Hello"}}, not {message!r:.80}')
        if not (isinstance(role := message.get("role"), str) and re.fullmatch(r"[\w-]+", role)):
            raise ValueError(f'a message\'s role is one word, such as "user", not {role!r:.80}')


def _mapped(function: Callable[[str], str], value: Any) -> Any:
    """Maps each string in a tree of JSON values. Other objects could print anything, and are refused."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Mapping):
        return {_mapped(function, key): _mapped(function, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(function, each) for each in value]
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
