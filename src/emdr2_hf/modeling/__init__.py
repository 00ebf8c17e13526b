"""The retriever, the reader and the model that joins them."""
