"""Columns of text: what they hold, and its parsing."""
