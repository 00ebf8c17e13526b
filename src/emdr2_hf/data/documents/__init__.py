"""Documents: `readers` has a reader for each format, which writes Markdown, and `parsing` makes plain text of that."""
