"""`emdr2 doctor`: what is installed, and whether each device computes what the CPU does."""
