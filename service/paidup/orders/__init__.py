"""What a checkout bought: its row, its Primer session, and raising its invoice."""
