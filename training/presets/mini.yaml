# The bundled small model, on a CPU.
model: mini
precision: float32
crop_to_size: true  # it knows one size, and unlearns its subjects at any other
progress:
  autocast: true
  windows: 1
  spatial: {steps: 1500, batch: 32, micro_batch: 256, rank: 16, learning_rate: 2.5e-3, warmup: 10, decay: linear}
  temporal: {steps: 500, batch: 2, micro_batch: 64, rank: 24, learning_rate: 1.5e-3, warmup: 10, decay: linear, high_noise: 1}
  text: {steps: 20, batch: 2, micro_batch: 64, rank: 16, learning_rate: 2.0e-4, warmup: 5, decay: linear}
paper:
  spatial: {steps: 300, batch: 32, micro_batch: 256, rank: 16, learning_rate: 2.0e-3, warmup: 10, decay: linear}
  temporal: {steps: 1500, batch: 4, micro_batch: 64, rank: 16, learning_rate: 2.0e-3, warmup: 10, decay: linear}
  text: {steps: 500, batch: 4, micro_batch: 64, rank: 16, learning_rate: 2.0e-3, warmup: 10, decay: linear}
