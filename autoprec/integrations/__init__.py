"""Front ends: thin layers between the engine and Trainer, TRL and accelerate."""
