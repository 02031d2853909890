"""How a run is spread over processes. Only this package knows of DDP's and FSDP's insides."""
