"""`autoprec doctor`: how a model would fare in 16 bits, against fp32."""
