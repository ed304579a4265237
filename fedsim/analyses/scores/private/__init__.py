"""Scores under an ε: the test rows' noised sums by bins of prediction, and all that follows from them."""
