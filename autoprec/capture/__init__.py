"""The user's own code in a step: checks on its calls of models, and the record of its loss."""
