"""`autoprec export`: folding powers of two into a model's weights, so that it is right in plain fp16."""
