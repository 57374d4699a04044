"""Measuring clips: amplitude and coherence, the paper's metrics, and the preference study."""
