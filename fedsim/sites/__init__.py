"""A study at real sites: the hub, a site, the link, and what those share."""
