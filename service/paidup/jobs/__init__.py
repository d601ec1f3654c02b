"""A small job queue on Postgres. A job carries only an id, and every kind is idempotent."""
