"""Imported before torch, which reads these as it loads. By default its threads wait for each other by spinning.

If another program takes a core, they then spin at each of a step's small operations, and it takes 40 times as long.
"""

import os

if "OMP_WAIT_POLICY" not in os.environ:  # so they spin for a few microseconds, and then sleep
    os.environ.update({"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "300")})
