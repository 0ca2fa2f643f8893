"""How weights are stored for the GPU, and how a kernel reads them."""
