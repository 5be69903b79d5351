"""JIT compilation, dense linear algebra and the spike-and-slab regression."""
