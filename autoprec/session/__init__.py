"""What keeps a run alive: warm-up, the audit, diagnosis and recovery."""
