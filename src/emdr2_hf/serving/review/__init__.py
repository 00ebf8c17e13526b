"""The owner's page: reviewing what askers have marked, and learning from that."""
