"""What both PyTorch and whaam are asked to do."""

import numpy as np

STEPS = 20
RNG = np.random.default_rng(0)
WEIGHTS = {"w": RNG.standard_normal((4, 5), np.float32), "b": RNG.standard_normal(5, np.float32)}
X = RNG.standard_normal((3, 6, 4), np.float32)
TARGETS = RNG.standard_normal((3, 6, 5), np.float32)
CLASSES = np.where(RNG.random((3, 6)) < 0.2, -100, RNG.integers(0, 5, (3, 6)))
TOKENS = RNG.integers(0, 40, (2, 5))

OPTIMIZERS = [
    ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.2}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    *[(name, {}) for name in ("Adam", "AdamW", "Adamax", "RMSprop", "Adagrad", "Adadelta")],
    ("Adam", {"lr": 0.3, "betas": (0.8, 0.5), "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.3, "amsgrad": True}),
    ("Adamax", {"lr": 0.1, "betas": (0.7, 0.9), "weight_decay": 0.1}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    (
        "Adagrad",
        {"lr": 0.3, "lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1},
    ),
    ("Adadelta", {"lr": 2.0, "rho": 0.5, "eps": 1e-3, "weight_decay": 0.1}),
]
LOSSES = [
    ("CrossEntropy", {"weight": [1, 2, 0.5, 1, 3], "label_smoothing": 0.1}, {"labels": CLASSES}),
    ("NextToken", {}, {"labels": CLASSES}),
    ("BinaryCrossEntropy", {}, {"labels": RNG.random((3, 6, 5), np.float32)}),
    ("MSE", {}, {"labels": TARGETS}),
    ("L1", {}, {"labels": TARGETS}),
    ("Huber", {"delta": 0.7}, {"labels": TARGETS}),
    ("KLDivergence", {"temperature": 2.0}, {"labels": TARGETS}),
    ("CTC", {}, {"labels": np.array([[1, 1, 4], [2, -100, -100], [-100, -100, -100]])}),
    (
        "CTC",
        {"blank": 4, "lengths": "frames"},
        {"labels": np.array([[0, 0], [3, 1], [2, -100]]), "frames": np.array([6, 3, 1])},
    ),
]
