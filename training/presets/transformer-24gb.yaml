# Up to CogVideoX-5B on a 24 GB card, and the 14B models on larger ones.
gradient_checkpointing: true
eight_bit: true
spatial: {steps: 500, batch: 4, micro_batch: 4, warmup: 50}
temporal: {steps: 2000, batch: 1, warmup: 50}
text: {steps: 500, batch: 1, warmup: 50}
progress:  # these models' shifted timesteps, or their loss, favour high noise already
  spatial: {high_noise: 1}
  temporal: {high_noise: 1}
  text: {high_noise: 1}
