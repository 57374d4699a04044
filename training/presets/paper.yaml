# The paper's section 4.1, for many large GPUs. It gives no ranks, so those are ours.
model: sd15
recipe: paper
frame_choice: dynamic
clean: false
mirror: false
spatial: {steps: 10000, batch: 1024, micro_batch: 16, learning_rate: 1.0e-4}
temporal: {steps: 10000, batch: 1024, learning_rate: 1.0e-4}
text: {steps: 10000, batch: 1024, learning_rate: 1.0e-4, untagged_share: 0}
