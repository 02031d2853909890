"""What a run writes: its plan, its state, its events and the list of a checkpoint's files."""
