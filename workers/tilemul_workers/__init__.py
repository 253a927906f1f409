"""The library that stores, searches and multiplies: no HTTP, and no Ray.

The names in `__init__.pyi` are all that the service and the SDK may import. Users reach it through
`tilemul.embedded`. Each module is loaded when one of its names is first used, so a Ray worker loads only the
engine.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
