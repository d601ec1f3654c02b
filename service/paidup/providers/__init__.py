"""Clients for Chargebee and Primer, which return typed records, and the executor of Chargebee writes."""
