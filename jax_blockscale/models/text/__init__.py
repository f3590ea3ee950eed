"""This package turns prompts and chats into token ids, and generated ids into text.

A chat goes through template.py and then control_tokens.py. A reply comes back through detokenizer.py and reply.py.
"""
