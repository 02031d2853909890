"""Loading a model by its name, making inputs for it, and measuring its plain fp16 inference."""
