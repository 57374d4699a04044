"""Triton kernels. Offsets that can pass 2³¹ are 64-bit, and counts that can pass 65,535 are on the first grid axis."""
