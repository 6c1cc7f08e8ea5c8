"""Chats in the forms that clients send, and how each becomes the same tokens every turn."""
