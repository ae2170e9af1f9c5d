"""Slow checks of whaam on real models, against PyTorch and ONNX Runtime."""
