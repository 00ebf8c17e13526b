"""Finding, uploading and describing saved models."""
