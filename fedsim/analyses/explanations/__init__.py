"""A study's explanations: the jobs of each fold, then the tables over all folds."""
