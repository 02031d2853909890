"""The life of a run: its models, its optimizer steps, and what happens when one goes wrong."""
