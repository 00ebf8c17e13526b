"""The passage index.

`store` holds a `corpus` with its `vectors`, and `search` and `bm25` search them. An index never changes: `build` makes
one, `editing` makes another from it, and `sync` works out the edit, by `matching` its sources with what it holds.
"""
