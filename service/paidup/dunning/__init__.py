"""Charges renewal invoices to saved methods, never twice, and retries those that are declined."""
