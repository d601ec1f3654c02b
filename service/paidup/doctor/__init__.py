"""`paidup doctor`: is this installation fit to run, and if not, what puts it right."""
