"""Process groups, Gloo links and CUDA streams."""
