# 4-bit experts. Attention is a small part of an MoE, and loses the most from rounding. MLX format.
default: int8-g64
modules:
  "*.experts": int4-g64
