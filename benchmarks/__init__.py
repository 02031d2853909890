"""Benchmarks, the architecture sweep, and the instruments that they share with the tests."""
