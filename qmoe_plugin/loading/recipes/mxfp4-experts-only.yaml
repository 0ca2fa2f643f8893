# As gpt-oss is published: only the routed experts are quantized. compressed-tensors format.
default: float
modules:
  "*.experts": mxfp4
