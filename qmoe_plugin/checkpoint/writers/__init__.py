"""Writing checkpoints in the ecosystem's formats. A writer never changes a value: it holds it or refuses."""
