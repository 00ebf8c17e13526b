"""The emdr2 command."""
