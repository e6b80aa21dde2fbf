"""cubemap beside the fastest ready-made tools, timed in the same run."""
