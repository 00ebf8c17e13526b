"""What colleagues say of answers, and what the owner makes of that."""
