"""The state that a pass changes, saved so that the pass can be undone or repeated."""
