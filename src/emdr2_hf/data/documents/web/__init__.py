"""Steps that bring a parsed HTML page to what a browser shows of it."""
