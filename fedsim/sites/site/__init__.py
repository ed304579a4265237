"""A real site: its owner's commands, policy and ledger, and what it answers a hub."""
