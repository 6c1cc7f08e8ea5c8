"""A process with this folder on its PYTHONPATH cannot find torch."""

import sys

sys.modules["torch"] = None
