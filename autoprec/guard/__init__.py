"""A module path that models pickled by the first release refer to."""
