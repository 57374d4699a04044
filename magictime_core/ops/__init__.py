"""Operations in torch and in Triton, the choice between them, and CUDA graphs."""
