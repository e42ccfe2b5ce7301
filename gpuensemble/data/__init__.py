"""Input validation, and the `Dataset` that trainers read."""
