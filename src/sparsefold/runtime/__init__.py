"""Trace PyTorch modules to ONNX graphs, and run the graphs without PyTorch."""
