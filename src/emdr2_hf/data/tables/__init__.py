"""Tables: their formats, and their cells as records."""
