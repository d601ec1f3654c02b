"""`paidup demo`: a scripted run of a real service against the sandbox."""
