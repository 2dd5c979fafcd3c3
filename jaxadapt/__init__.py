"""How wrong can a learner be on a family of tasks, and do adaptive queries help?"""

import lazy_loader

# The public names are listed in `__init__.pyi` and load on first use, so `--help` skips JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
