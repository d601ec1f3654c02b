"""`paidup demo`: a real service and the sandbox, telling a short story."""
