"""`autoprec doctor`: loading a model, making inputs for it, and measuring it against fp32."""
