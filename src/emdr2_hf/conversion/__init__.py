"""Other projects' checkpoints in, and plain models out."""
