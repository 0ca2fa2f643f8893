# For when memory is short. MLX format.
default: int6-g64
embeddings: int6-g64
modules:
  "*.experts": int3-g64
