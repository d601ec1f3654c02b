"""`paidup doctor`: checks that this installation can run, and says how to fix what is wrong."""
