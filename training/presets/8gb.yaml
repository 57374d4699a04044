# An 8 GB card: the same training as 24gb, taken in smaller pieces.
gradient_checkpointing: true
spatial: {steps: 1000, batch: 8, micro_batch: 4, warmup: 50}
temporal: {steps: 2000, batch: 2, micro_batch: 1, warmup: 50}
text: {steps: 500, batch: 2, micro_batch: 1, warmup: 50}
