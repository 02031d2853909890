"""Putting autoprec into a program that does not mention it."""
