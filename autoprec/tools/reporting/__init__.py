"""Plans, runs and verdicts for people to read: terminal text and one HTML page. Nothing here needs torch."""
