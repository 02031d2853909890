"""What runs in every step: regions, the scaler and CPU rehearsal."""
