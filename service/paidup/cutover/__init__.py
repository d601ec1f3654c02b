"""Moving a live business in: its stages, and what has to be true before each."""
