"""How a seq2seq or a decoder-only backbone reads and writes."""
