"""Experiments on test accounts, for behaviour that the providers do not document."""
