"""The hub of a study across real sites: the coordinator's commands, and the study that they run."""
