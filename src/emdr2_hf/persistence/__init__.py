"""Saving, loading and uploading a model as one self-contained folder."""
