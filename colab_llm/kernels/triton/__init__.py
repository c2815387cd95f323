"""The GPU's kernels, for tensor cores from the T4 (sm75) up."""
