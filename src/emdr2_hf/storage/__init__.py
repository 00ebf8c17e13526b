"""Saved folders: their files, their digests, and the Hub."""
