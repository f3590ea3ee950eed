"""Turns a sequence's generated tokens into pieces of text, and says when it has ended."""

import bisect
from collections.abc import Collection, Sequence

from jax_blockscale.models.sampling import NOT_FINITE
from jax_blockscale.models.text.tokenizer import Tokenizer


class Reply:
    """A `Reply` collects tokens until an end token, a stop string or its limit.

    What `add` returns is final: it ends on a whole character, and holds no beginning of a stop string. Without a
    tokenizer there are only ids. A reply that `continues` a text keeps its first space.
    """

    def __init__(
        self,
        limit: int,
        end_tokens: Collection[int],
        tokenizer: Tokenizer | None,
        stop: Sequence[str],
        continues: bool,
    ) -> None:
        self.limit, self.is_done = limit, limit == 0
        self.ids: list[int] = []
        self.pieces: list[str] = []
        self._end_tokens, self._tokenizer, self._stop, self._continues = end_tokens, tokenizer, stop, continues
        self._undecoded: list[int] = []  # the tokens of a character that is not yet whole
        self._held, self._length = "", 0  # the text that may begin a stop string, and the length of the text before it
        self._marks = [(0, 0)]  # lengths of the text, each with the number of ids that give it
        self._final_ids = 0

    def add(self, token: int) -> tuple[list[int], str]:
        """Takes the next token, and returns the ids and the text that have become final."""
        if token == NOT_FINITE:
            raise FloatingPointError("the model's logits are not finite; its weights hold NaN, or its dtype overflows")
        if token not in self._end_tokens:
            self.ids.append(token)
            self._undecoded.append(token)
        self.is_done = token in self._end_tokens or len(self.ids) == self.limit
        piece, before = self._next_piece(self._tokenizer) if self._tokenizer else "", self._final_ids
        self.pieces.append(piece)
        self._final_ids = len(self.ids) if self.is_done or not self._stop else self._ids_of_final_text()
        return self.ids[before : self._final_ids], piece

    def _next_piece(self, tokenizer: Tokenizer) -> str:
        # The library's `DecodeStream` raises where byte tokens are not valid UTF-8, which sampling can give.
        text = tokenizer.decode(self._undecoded, self._continues)
        if text and (self.is_done or not text.endswith("\N{REPLACEMENT CHARACTER}")):
            self._held, self._undecoded, self._continues = self._held + text, [], True
            self._marks.append((self._length + len(self._held), len(self.ids)))

        stops = [self._held.index(stop) for stop in self._stop if stop in self._held]
        end = min(stops) if stops else len(self._held) if self.is_done else self._start_of_possible_stop()
        piece, self._held, self._length = self._held[:end], self._held[end:], self._length + end
        if stops:
            self.is_done = True
            del self.ids[self._ids_of_final_text() :]
        return piece

    def _start_of_possible_stop(self) -> int:
        starts = range(len(self._held))
        return next((at for at in starts if any(stop.startswith(self._held[at:]) for stop in self._stop)), len(starts))

    def _ids_of_final_text(self) -> int:
        """Returns the number of ids whose text is all final."""
        return self._marks[bisect.bisect(self._marks, self._length, key=lambda mark: mark[0]) - 1][1]
