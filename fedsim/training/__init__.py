"""The design of a study, and the trainings of its folds."""
