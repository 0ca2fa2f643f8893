"""Models pickled by qmoe 0.1.0 name their classes in `qmoe_plugin.checkpoint.skeleton.grafts`."""

import sys

from qmoe_plugin.models import grafts

sys.modules[f"{__name__}.grafts"] = grafts
