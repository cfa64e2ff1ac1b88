"""What differs between operating systems. Each has two modules, which offer the same names as the other's.

`system` is about files and processes, and `qualcomm` about where Qualcomm's libraries are and which of them suit.
"""

import sys

if sys.platform == "win32":
    from . import windows as system
    from . import windows_qualcomm as qualcomm
else:
    from . import linux as system
    from . import linux_qualcomm as qualcomm

__all__ = ["qualcomm", "system"]
