"""Collects one sequence's generated tokens, and says when it has ended."""

import bisect
from collections.abc import Collection, Sequence

from jax_blockscale.models.checks import not_finite
from jax_blockscale.models.sampling import NOT_FINITE
from jax_blockscale.models.text.detokenizer import Detokenizer


class Reply:
    """A `Reply` collects tokens until an end token, a stop string or its limit. With no detokenizer it has no text."""

    def __init__(
        self, limit: int, end_tokens: Collection[int], detokenizer: Detokenizer | None, stop: Sequence[str]
    ) -> None:
        self.limit, self._end_tokens, self._detokenizer, self._stop = limit, end_tokens, detokenizer, stop
        self.ids: list[int] = []
        self.text, self.is_done = "", limit == 0
        self._lengths = [(0, 0)]  # lengths of the text, each with the number of ids that give it
        self._given_ids = self._given_text = 0  # how much `add` has returned

    def add(self, token: int) -> tuple[list[int], str]:
        """Takes the next token, and returns the ids and the text that no stop string can take back any more."""
        if token == NOT_FINITE:
            raise not_finite()
        is_end = token in self._end_tokens
        if not is_end:
            self.ids.append(token)
        self.is_done = is_end or len(self.ids) == self.limit
        if self._detokenizer:
            self._extend("" if is_end else self._detokenizer.add(token))
            self._extend(self._detokenizer.flush() if self.is_done else "")
            self._end_at_a_stop()

        length = len(self.text) if self.is_done else self._start_of_possible_stop()
        count = self._ids_within(length) if self._stop and not self.is_done else len(self.ids)
        final = self.ids[self._given_ids : count], self.text[self._given_text : length]
        self._given_ids, self._given_text = count, length
        return final

    def _extend(self, piece: str) -> None:
        if piece:
            self.text += piece
            self._lengths.append((len(self.text), len(self.ids)))

    def _end_at_a_stop(self) -> None:
        if starts := [start for stop in self._stop if (start := self.text.find(stop, self._given_text)) >= 0]:
            self.text, self.is_done = self.text[: min(starts)], True
            del self.ids[self._ids_within(len(self.text)) :]

    def _start_of_possible_stop(self) -> int:
        starts = range(self._given_text, len(self.text))
        return next(
            (at for at in starts if any(stop.startswith(self.text[at:]) for stop in self._stop)), len(self.text)
        )

    def _ids_within(self, length: int) -> int:
        """Returns the number of ids whose text lies wholly within the first `length` characters."""
        return self._lengths[bisect.bisect(self._lengths, length, key=lambda each: each[0]) - 1][1]
