"""Documents: each format becomes Markdown, and Markdown becomes plain text with an outline."""
