"""SHAP values: the estimator, its fast path, and the backgrounds and statistics that clients share."""
