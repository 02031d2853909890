"""How a run is spread over processes. Only this package knows of the insides of DDP, FSDP and DeepSpeed."""
