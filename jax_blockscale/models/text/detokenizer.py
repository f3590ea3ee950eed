"""Turns generated tokens into text as they come."""

import re

from jax_blockscale.models.text.tokenizer import Tokenizer


class Detokenizer:
    """A `Detokenizer` gives text in whole characters. Text that `continues` a prompt keeps its first space.

    The library's `DecodeStream` would raise where byte tokens are not valid UTF-8, which sampling can give.
    """

    def __init__(self, tokenizer: Tokenizer, continues: bool) -> None:
        self._tokenizer, self._continues = tokenizer, continues
        self._waiting: list[int] = []  # the tokens of a character that is not yet whole

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text = self._tokenizer.decode(self._waiting, self._continues)
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._waiting, self._continues = [], True
        return text

    def flush(self) -> str:
        """Returns the text that is still waiting, whole or not."""
        waiting, self._waiting = self._waiting, []
        return self._tokenizer.decode(waiting, self._continues)


class HarmonyDetokenizer(Detokenizer):
    """A `HarmonyDetokenizer` reads gpt-oss's reply, which is several messages, each under a header with its channel.

    It puts the reasoning between <think> tags, as other models do, and leaves out the header of the final answer. Any
    other header, such as a tool call's, is shown in brackets.
    """

    MARKERS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, continues=False)
        self._markers = {tokenizer.special_ids[marker]: marker for marker in self.MARKERS}
        self._is_in_header, self._closing = False, ""

    def add(self, token: int) -> str:
        marker = self._markers.get(token)
        if self._is_in_header and marker == "<|message|>":
            return self._opening()
        if self._is_in_header:
            self._waiting.append(token)
            return ""
        if marker in ("<|start|>", "<|channel|>"):
            self._is_in_header = True
            return self.flush()
        return self.flush() + self._closing if marker == "<|end|>" else super().add(token)

    def _opening(self) -> str:
        header = self._tokenizer.backend.decode(self._waiting, skip_special_tokens=False)
        words = re.sub(r"^assistant|<\|\w+\|>", " ", header).split()
        is_reasoning = words == ["analysis"]
        self._waiting, self._is_in_header, self._closing = [], False, "</think>\n\n" if is_reasoning else "\n\n"
        return "<think>" if is_reasoning else "" if words[:1] == ["final"] else f"[{' '.join(words)}] "


def detokenizer_of(tokenizer: Tokenizer, is_chat: bool) -> Detokenizer:
    if is_chat and all(marker in tokenizer.special_ids for marker in HarmonyDetokenizer.MARKERS):
        return HarmonyDetokenizer(tokenizer)
    return Detokenizer(tokenizer, continues=not is_chat)
