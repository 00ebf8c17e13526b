"""Excel workbooks, with their cells as Excel shows them."""
