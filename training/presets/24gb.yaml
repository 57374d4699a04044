# A 24 GB card. Without checkpointing, one clip of 16 x 512 x 512 would all but fill it.
gradient_checkpointing: true
spatial: {steps: 1000, batch: 8, micro_batch: 8, warmup: 50}
temporal: {steps: 2000, batch: 2, micro_batch: 2, warmup: 50}
text: {steps: 500, batch: 2, micro_batch: 2, warmup: 50}
