"""The control API, which plays customers, staff and bad luck, and its client."""
