"""The SD1.5 family: plain module trees, one forward pass, and the operations that it runs on."""
