import os

# Set before ONNX Runtime is first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
