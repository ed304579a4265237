"""Table 1, the patients' characteristics by site and by outcome, and their Kaplan-Meier curves."""
