"""The families, learners and claims of *Adaptivity Under Realizability Constraints*."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
