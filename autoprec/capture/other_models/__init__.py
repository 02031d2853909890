"""Auxiliary models: those that run in a step and are not trained by it, such as a teacher or a frozen encoder."""
