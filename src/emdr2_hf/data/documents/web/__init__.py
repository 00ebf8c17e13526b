"""HTML. `styles` applies a page's CSS, `shown` reduces the page to what a browser shows, and `pages` writes that."""
