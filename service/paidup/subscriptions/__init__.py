"""Subscriptions: starting a parked one, cancelling, resuming, and the watchdog."""
