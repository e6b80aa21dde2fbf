"""Random forests: grown by scikit-learn, applied by a compiled kernel."""
