"""Recover an image from compressed, small, noisy or holed measurements, with a guide."""

import lazy_loader

from sparsefold.common.extras import report_missing_extras

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = report_missing_extras()(__getattr__)
