"""Tokenizes prompts and sample text for the examples."""

import pathlib
from pydoc_data.topics import topics

import numpy as np
from config import file_of
from tokenizers import Tokenizer

# A model uses the first chat template whose opening token is in its vocabulary.
_CHATS = (
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    "<|start|>user<|message|>{}<|end|><|start|>assistant",
)


def tokenizer_of(source: str | pathlib.Path) -> Tokenizer:
    return Tokenizer.from_str(file_of(source, "tokenizer.json").read_text("utf-8"))


def chat_prompt(tokenizer: Tokenizer, message: str) -> list[int]:
    known = (chat for chat in _CHATS if tokenizer.token_to_id(chat[: chat.index(">") + 1]) is not None)
    return tokenizer.encode(next(known, "{}").format(message)).ids


def help_pages(tokenizer: Tokenizer, length: int) -> np.ndarray:
    """Returns `[sequences, length]` tokens of Python's own help, which is English that needs no download."""
    ids = tokenizer.encode("\n".join(topics[name] for name in sorted(topics)), add_special_tokens=False).ids
    return np.reshape(ids[: len(ids) // length * length], (-1, length))
