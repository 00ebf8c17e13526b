"""What a step computes. The loop is the same for all tasks."""
