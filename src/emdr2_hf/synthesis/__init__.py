"""Questions written from passages, by a model."""
