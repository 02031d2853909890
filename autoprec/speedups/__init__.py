"""Faster forms of what a model computes, and choosing among them. It needs no session."""
