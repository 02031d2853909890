"""Which format each module computes in: measuring that, deciding it, and putting it in force."""
