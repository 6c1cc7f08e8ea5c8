"""Turning a reply's tokens into text, thinking and tool calls.

transformers' response parser and mlx-lm's tool parsers read a call only once it is whole, and end
it at the first closing tag. The common formats are therefore read here, as they are written.
mlx-lm's parsers read the others.
"""

from mlx_cache.chat.replies.parsing.parser import ReplyParser

__all__ = ["ReplyParser"]
