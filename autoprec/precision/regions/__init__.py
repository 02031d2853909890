"""A plan in force on a model."""
