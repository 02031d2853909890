"""Weights in 16 bits: their extra bits, their update and merging adapters into them. It needs no session."""
