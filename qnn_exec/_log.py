"""The package's logger."""

import logging

logger = logging.getLogger("qnn_exec")
logger.addHandler(logging.NullHandler())
