"""Starting from other projects' encoders and seq2seq models."""
