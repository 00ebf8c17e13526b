"""From passages to an answer: the `Reader` interface, and choosing, grounding and citing what readers propose."""
