"""Other projects' checkpoints, as models of this package."""
