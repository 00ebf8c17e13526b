"""The stock models inside ours: loading them, adding layers to them, and running them cheaply."""
