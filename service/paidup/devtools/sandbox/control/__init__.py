"""The control API, which simulates customers, staff and faults, and its client."""
