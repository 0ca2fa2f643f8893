"""Choosing a layer's kernels: by a rule, or by what its device checks and times."""
