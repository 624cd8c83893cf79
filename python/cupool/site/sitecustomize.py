"""Does the work of cupool.pth where Python does not read that file, as in a `pip --target` folder.

Python runs this module at its start if this folder is on PYTHONPATH. Every Python that inherits
that path runs it, so the syntax must suit even Python 2.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_OLDEST_PYTHON = (3, 10)

if os.environ.get("CUPOOL_TORCH", "0") not in ("", "0") and sys.version_info >= _OLDEST_PYTHON:
    # The packages beside cupool may be built for another Python, so their folder does not stay.
    sys.path.insert(0, os.path.dirname(os.path.dirname(_FOLDER)))
    try:
        from cupool import _startup
    finally:
        del sys.path[0]
    _startup.start()

# This module hides the user's own sitecustomize, so it steps aside and repeats the import. If there
# is no other, the import raises the ImportError that site.py expects and ignores.
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
_this_module = sys.modules.pop("sitecustomize")  # Python 2 clears a module that nothing refers to.
__import__("sitecustomize")
