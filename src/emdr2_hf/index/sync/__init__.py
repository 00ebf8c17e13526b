"""Keeping an index in step with its sources."""
