"""The web pages: passages as HTML, the templates, and the page for askers."""
