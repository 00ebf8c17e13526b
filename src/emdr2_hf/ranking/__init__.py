"""p(passage | question): the terms of a passage's score, and search by their sum."""
