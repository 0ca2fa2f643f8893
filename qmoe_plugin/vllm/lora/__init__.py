"""LoRA on quantized experts. On linear layers, vLLM's own wrappers add their terms to our results."""
