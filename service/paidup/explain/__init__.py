"""`paidup explain`: a timeline and a verdict for any id."""
