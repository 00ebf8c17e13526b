"""Other ways to use a model: a pipeline, a web page, and plain exports."""
