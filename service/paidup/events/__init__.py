"""Outbound events: the outbox, the feed that is polled, and delivery to receivers."""
