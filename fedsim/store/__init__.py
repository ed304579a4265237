"""Atomic files, keyed jobs and the run folder. Nothing here is a pickle."""
