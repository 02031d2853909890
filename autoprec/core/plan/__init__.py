"""The plan and its parts, as plain values. Nothing here needs torch."""
