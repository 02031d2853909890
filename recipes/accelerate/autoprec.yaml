# Settings for AutoPrecPlugin and `autoprec run`. These are the defaults; docs/configuration.md explains them.
#
#   AUTOPREC_CONFIG=recipes/accelerate/autoprec.yaml accelerate launch examples/accelerate_loop.py
dtype: auto
allow_bf16: auto
storage: auto
fuse: true
compile_update: auto
warmup_steps: auto
headroom: 4
tolerance: auto
verify_every: auto
overrides: {} # such as {lm_head: fp32}
on_bad_batch: skip
max_consecutive_skips: auto
