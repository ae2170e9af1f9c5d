"""Trains and runs ONNX models.

``train``, ``evaluate`` and ``predict`` each do a whole job in one call, as the command does. For
more control, a ``Session`` runs a model and a ``Trainer`` improves one.
"""

import importlib
from types import ModuleType

from whaam import schedule
from whaam._builder import Builder
from whaam._custom import CustomOp
from whaam._data import Data
from whaam._errors import Error
from whaam._generator import Generator, Reply
from whaam._jobs import evaluate, predict, train
from whaam._losses import (
    CTC,
    L1,
    MSE,
    BinaryCrossEntropy,
    CrossEntropy,
    Huber,
    KLDivergence,
    NextToken,
)
from whaam._model import Model, Parameter, TensorInfo, grad, jacobian, load
from whaam._native import __version__
from whaam._optimizers import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, Lamb, RMSprop
from whaam._options import LoRA
from whaam._session import Session
from whaam._trainer import Trainer

__all__ = [
    "CTC",
    "L1",
    "MSE",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "BinaryCrossEntropy",
    "Builder",
    "CrossEntropy",
    "CustomOp",
    "Data",
    "Error",
    "Generator",
    "Huber",
    "KLDivergence",
    "Lamb",
    "LoRA",
    "Model",
    "NextToken",
    "Parameter",
    "RMSprop",
    "Reply",
    "Session",
    "TensorInfo",
    "Trainer",
    "__version__",
    "evaluate",
    "grad",
    "jacobian",
    "load",
    "predict",
    "schedule",
    "train",
]


def __getattr__(name: str) -> ModuleType:
    # They need the package onnx, which is optional.
    if name in ("backend", "popart"):
        return importlib.import_module(f"whaam.{name}")
    raise AttributeError(f"module 'whaam' has no attribute '{name}'")
