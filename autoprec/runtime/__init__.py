"""What runs in every step: regions, master weights, the scaler and CPU rehearsal."""
