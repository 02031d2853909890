"""The front end for a script's own `torch.autocast` loop."""
