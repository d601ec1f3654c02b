"""A seeded simulation of a whole site. docs/guarantees.md describes it."""
