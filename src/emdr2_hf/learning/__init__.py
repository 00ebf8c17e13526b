"""Learning from a feedback file, and replacing the served model if that is no worse."""
