"""Maximising the likelihood, choosing the rule and measuring the curvature. Returns plain records."""
