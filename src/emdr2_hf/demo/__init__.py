"""The data of `emdr2 demo`."""
