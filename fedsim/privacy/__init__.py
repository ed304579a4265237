"""Mechanisms, accounting and the frozen plan that binds them."""
