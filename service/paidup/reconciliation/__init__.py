"""Finds where Primer, Chargebee and the wallets disagree, and repairs it."""
