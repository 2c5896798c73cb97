"""Our own translations of ATen operators, where the stock ones are wrong, missing or verbose."""

from hvexport.capture.aten import elementwise, layers, pools, resize, views, windows
from hvexport.capture.aten.call import TRANSLATIONS, Call

__all__ = ["TRANSLATIONS", "Call", "elementwise", "layers", "pools", "resize", "views", "windows"]
