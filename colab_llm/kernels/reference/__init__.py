"""Plain torch: what the other kernels are checked against, and the last step down."""
