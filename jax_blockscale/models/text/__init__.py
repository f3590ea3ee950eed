"""This package turns prompts and chats into token ids, and generated ids into text."""
