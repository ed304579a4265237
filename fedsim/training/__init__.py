"""One fit and one evaluation for central, lone and federated models alike."""
