"""What differs between operating systems. `linux.py` and `windows.py` offer the same names, as `system`."""

import sys

if sys.platform == "win32":
    from . import windows as system
else:
    from . import linux as system

__all__ = ["system"]
