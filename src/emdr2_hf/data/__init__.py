"""Files to datasets: passages and questions."""
