"""Automatic top-up: buys credits with the saved card when a balance runs low."""
