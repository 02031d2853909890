"""CUDA's rules for fp16 on a CPU, so that a run can be rehearsed without a GPU."""
