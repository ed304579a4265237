"""The modules whose analyses a study runs. To import one lists its analyses, and any queries of its own."""

from fedsim.analyses import audit, coefficients, predictions, privacy_spent, proportional_hazards, rounds
from fedsim.analyses.explanations import scenarios
from fedsim.analyses.scores.private import analysis as private_scores
from fedsim.analyses.table_one import analysis as table_one

__all__ = [
    "audit",
    "coefficients",
    "predictions",
    "privacy_spent",
    "private_scores",
    "proportional_hazards",
    "rounds",
    "scenarios",
    "table_one",
]
