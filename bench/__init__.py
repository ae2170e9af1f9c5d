"""The benchmark and the workload checks: see ``scripts/bench`` and ``scripts/check-workloads``.

Importing this package turns off the peers' usage reporting. Every process enters through it, so
that happens before any peer is imported.
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# OpenVINO's opt-out is a file in the user's home. Without this module it uses a silent stub.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
