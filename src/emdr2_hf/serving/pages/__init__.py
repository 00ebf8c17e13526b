"""What the web pages are made of: passages as documents and as HTML, the templates, and the static files."""
