"""Tries, on test accounts, what the providers' documents leave open."""
