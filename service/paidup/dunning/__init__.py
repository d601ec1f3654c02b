"""Charges renewal invoices to saved payment methods, and retries declines (see retry_schedule.py)."""
