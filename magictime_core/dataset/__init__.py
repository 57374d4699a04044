"""The ChronoMagic pipeline: curate, split and caption footage, and read the result for training."""
