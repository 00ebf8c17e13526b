"""A model as the retriever of another framework. Each module needs the extra of its name."""
