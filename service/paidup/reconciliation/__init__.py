"""Finds where Primer, Chargebee and the wallets disagree. It changes nothing."""
