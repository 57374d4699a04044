# Up to CogVideoX-5B on a 24 GB card, and the 14B models on larger ones.
gradient_checkpointing: true
eight_bit: true
spatial: {steps: 500, batch: 4, micro_batch: 4, warmup: 50}
temporal: {steps: 2000, batch: 1, warmup: 50}
text: {steps: 500, batch: 1, warmup: 50}
