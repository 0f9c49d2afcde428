"""Train the guided network: on simulated operators, or on one instrument. Needs PyTorch."""
