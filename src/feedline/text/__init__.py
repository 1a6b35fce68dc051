"""Text and conversations to token ids. The tokenizer's library is imported at first use."""

from feedline.text._chat import Chat
from feedline.text._tokenize import Tokenize

__all__ = ["Chat", "Tokenize"]
