"""The front end for transformers' Trainer and its subclasses, TRL's among them."""
