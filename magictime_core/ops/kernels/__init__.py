"""Triton kernels. Offsets that can pass 2³¹ are 64-bit, and counts that can pass 65,535 are on the first grid axis.

In their arguments, X is the input and Y or OUT the result; W and B are a layer's weight and bias. R counts rows, P a
frame's pixels, F frames and C channels, and a matrix product is [M, K] × [K, N]. A B in front of such a count (BR, BC)
is its block size. Given DY, the gradient at its result, a kernel computes the backward pass instead.
"""
