"""The trainer, and learning from reviews."""
