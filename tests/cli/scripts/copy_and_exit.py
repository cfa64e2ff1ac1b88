import sys

import sharedmem

sharedmem.asarray(b"abc")
print(__name__, sys.argv)
sys.exit(3)
