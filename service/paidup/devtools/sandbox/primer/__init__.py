"""Primer API 2.4 and its webhooks."""
