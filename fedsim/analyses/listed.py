"""The modules whose analyses a study runs. To import one lists its analyses, and any queries of its own."""

from fedsim.analyses import audit, coefficients, predictions, privacy_spent, rounds
from fedsim.analyses.explanations import scenarios

__all__ = ["audit", "coefficients", "predictions", "privacy_spent", "rounds", "scenarios"]
