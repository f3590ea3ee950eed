"""Encodes a rendered chat so that a message's text cannot become a control token.

The *control tokens* give a chat its structure. They are the special tokens, and the other added tokens that mark a role
or that the template writes: DeepSeek's role markers, for one, are not called special.
"""

import re
import uuid
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers

from jax_blockscale.models.text.template import Rendered

_MARKER = re.compile(r"[<\[].+[>\]]")
# A template may put such a marker together, as in '<|' + role + '|>'.
_OF_A_ROLE = re.compile("[|\N{FULLWIDTH VERTICAL LINE}]|system|user|assistant|tool", re.IGNORECASE)


class _Found(NamedTuple):
    id: int
    start: int
    stop: int


class ControlTokens:
    """`ControlTokens` knows the control tokens of a tokenizer, given the source of its templates."""

    def __init__(self, backend: tokenizers.Tokenizer, templates: str) -> None:
        def is_control(text: str) -> bool:
            return bool(_MARKER.fullmatch(text) and (text in templates or _OF_A_ROLE.search(text)))

        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        self._unknown = getattr(backend.model, "unk_token", None)
        self.texts = {
            id: token.content
            for id, token in self._added.items()
            if token.content.strip() and (token.special or is_control(token.content))
        }

    def encode(self, chat: Rendered) -> list[int]:
        """Returns the usual ids, unless a message spells a control token. That is then encoded as plain characters."""
        usual, masked = (self._backend.encode(text, add_special_tokens=False) for text in chat)
        # A normalizer may make a control token of other characters, so the template's must be spelled exactly.
        own = [each for each in self._find(masked, chat.masked) if self._is_spelled(each, chat.masked)]
        if [each.id for each in self._find(usual, chat.text)] == [each.id for each in own]:
            return usual.ids
        return self._encode_around(chat.text, own)

    def _find(self, encoding: tokenizers.Encoding, text: str) -> list[_Found]:
        """Lists the control tokens. The one for unknown characters counts only where the text spells it."""
        found = (_Found(id, *span) for id, span in zip(encoding.ids, encoding.offsets, strict=True) if id in self.texts)
        return [each for each in found if self.texts[each.id] != self._unknown or self._is_spelled(each, text)]

    def _is_spelled(self, token: _Found, text: str) -> bool:
        return self.texts[token.id] in text[token.start : token.stop]

    def _encode_around(self, text: str, own: Sequence[_Found]) -> list[int]:
        """Encodes `text` by a tokenizer that lacks the control tokens, but has one stand-in for all of `own`."""
        plain, stand_in = tokenizers.Tokenizer(self._backend.model), uuid.uuid4().hex
        plain.normalizer, plain.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        others = {id: token for id, token in self._added.items() if id not in self.texts}
        plain.add_tokens([*others.values(), stand_in])
        renumbered = {plain.token_to_id(token.content): id for id, token in others.items()}

        edges = [0, *(edge for each in own for edge in (each.start, each.stop)), len(text)]
        between = (text[start:stop] for start, stop in zip(edges[0::2], edges[1::2], strict=True))
        ids, remaining, stand_in_id = [], iter(own), plain.token_to_id(stand_in)
        for id in plain.encode(stand_in.join(between)).ids:
            ids.append(next(remaining).id if id == stand_in_id else renumbered.get(id, id))
            if id != stand_in_id and (spelled := self.texts.get(ids[-1], self._unknown)) != self._unknown:
                raise ValueError(f"a message has {spelled!r}, which this tokenizer can only encode as a special token")
        return ids
