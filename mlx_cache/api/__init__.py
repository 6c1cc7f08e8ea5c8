"""The library's ways in."""
