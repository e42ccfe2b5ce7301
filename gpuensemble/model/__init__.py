"""Fitted trees, as everything but their training reads them."""
