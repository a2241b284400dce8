"""The demo, and the experiments of the paper."""
