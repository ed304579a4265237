"""Flower's SuperLink as the way between a hub and real sites.

Flower has no public API for a node that stays warm, so these modules use private names, as compat.py does.
"""
