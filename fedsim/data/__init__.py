"""Data sets: reading them, splitting them into folds, and turning raw rows into model inputs."""
