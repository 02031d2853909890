"""The front end for accelerate."""
