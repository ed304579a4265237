"""Scores with their intervals: from predictions, as they leave a site, and pooled over sites."""
