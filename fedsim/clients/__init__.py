"""What a study can ask its clients, and the one place where their sums get noise."""
