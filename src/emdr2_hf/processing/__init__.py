"""From text to tensors: templates, lengths and batches."""
