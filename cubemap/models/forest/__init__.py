"""Random forests: scikit-learn's trees, grown and applied by compiled kernels."""
