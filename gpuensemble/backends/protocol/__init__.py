"""The primitives that every backend provides, and their arguments."""
