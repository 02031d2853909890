"""Fitting the plan and the loss scale to batches, and verifying them against fp32."""
