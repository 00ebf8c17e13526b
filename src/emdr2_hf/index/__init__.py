"""The passage index and its search back ends."""
