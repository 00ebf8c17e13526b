"""A short end-to-end run on a fictional corpus."""
