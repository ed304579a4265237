"""Statistics on stored tables."""
