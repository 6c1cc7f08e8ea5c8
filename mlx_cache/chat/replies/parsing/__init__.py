"""Turning a reply's tokens into text, thinking and tool calls.

transformers' response parser and mlx-lm's tool parsers read a call only once it is whole, end it at
the first closing tag, and guess where they cannot read it. So every format is read here.
"""
