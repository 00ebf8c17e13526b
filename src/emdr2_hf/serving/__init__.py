"""The two servers: one that answers colleagues, and one on which the owner reviews their feedback."""
