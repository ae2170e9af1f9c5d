"""Trains and runs ONNX models."""

import importlib
from types import ModuleType

from whaam._custom import CustomOp
from whaam._data import Data
from whaam._errors import Error
from whaam._losses import MSE, BinaryCrossEntropy, CrossEntropy
from whaam._model import Model, Parameter, TensorInfo, grad, load
from whaam._native import __version__
from whaam._optimizers import SGD, Adam, AdamW
from whaam._session import Session
from whaam._trainer import Trainer

__all__ = [
    "MSE",
    "SGD",
    "Adam",
    "AdamW",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "CustomOp",
    "Data",
    "Error",
    "Model",
    "Parameter",
    "Session",
    "TensorInfo",
    "Trainer",
    "__version__",
    "grad",
    "load",
]


def __getattr__(name: str) -> ModuleType:
    # It needs the package onnx, which is optional.
    if name == "backend":
        return importlib.import_module("whaam.backend")
    raise AttributeError(f"module 'whaam' has no attribute '{name}'")
