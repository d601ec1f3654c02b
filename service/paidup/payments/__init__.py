"""The payment saga (start at saga.py), the three routes into it, refunds and disputes."""
