"""What every other part builds on: settings, the plan, the journal, and helpers for tensors and modules."""
