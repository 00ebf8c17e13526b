"""p(answer | question, passages): the readers, and choosing and citing an answer."""
