"""A study's explanations: the jobs of each fold, then the tables over all folds."""

from fedsim.study.explanations.scenarios import FoldExplanations, explain_fold
from fedsim.study.explanations.tables import explanation_tables

__all__ = ["FoldExplanations", "explain_fold", "explanation_tables"]
