# Wan 1.3B or Open-Sora-Plan on a 12 GB card. The text encoder does not fit beside the transformer, which rules out
# the text stage.
gradient_checkpointing: true
stages: [spatial, temporal]
spatial: {steps: 500, batch: 4, micro_batch: 4, warmup: 50}
temporal: {steps: 2000, batch: 1, warmup: 50}
progress:  # these models' shifted timesteps, or their loss, favour high noise already
  spatial: {high_noise: 1}
  temporal: {high_noise: 1}
  text: {high_noise: 1}
