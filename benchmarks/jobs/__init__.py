"""Whole fine-tunes of real models in fp32, in stock 16 bits and under autoprec, judged by the models that they save."""
