"""The front end for inference."""
