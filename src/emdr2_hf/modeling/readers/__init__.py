"""What the model asks of a reader, and how Fusion-in-Decoder gives it."""
