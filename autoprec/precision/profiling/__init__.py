"""Measuring passes over one batch, which leave no trace in the run."""
