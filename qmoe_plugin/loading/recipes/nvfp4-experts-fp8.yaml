# NVFP4 experts, and FP8 for every other projection. compressed-tensors format.
default: fp8-channel
modules:
  "*.experts": nvfp4
