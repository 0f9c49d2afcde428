"""Recover signals and images from too few measurements."""

import os

import lazy_loader

from sparsefold.common.extras import report_missing_extras

# ONNX Runtime reads this when it is imported, and otherwise stores a device ID and uploads events.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.3.0"
# __init__.pyi lists the public names. Each is imported on first use, so PyTorch stays optional.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = report_missing_extras()(__getattr__)
