"""Writes the results from PyTorch that the tests compare with."""

import json
from pathlib import Path

import onnx
import torch
from recipes import LOSSES, OPTIMIZERS, STEPS, TARGETS, TOKENS, WEIGHTS, X
from torch import nn
from torch.nn import functional as F

HERE = Path(__file__).parent


def ctc(y, labels, blank=0, lengths=None, frames=None):
    frames = torch.full([len(y)], y.shape[1]) if lengths is None else frames
    scores = y.log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(scores, labels.clamp(min=0), frames, (labels >= 0).sum(1), blank)


def divergence(y, labels, temperature):
    student = (y / temperature).flatten(0, 1).log_softmax(-1)
    teacher = (labels / temperature).flatten(0, 1).log_softmax(-1)
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True) * temperature**2


FORMULAS = {
    "CrossEntropy": lambda y, labels, weight, **options: F.cross_entropy(
        y.transpose(1, 2), labels, torch.tensor(weight), **options
    ),
    "NextToken": lambda y, labels: F.cross_entropy(y[:, :-1].transpose(1, 2), labels[:, 1:]),
    "BinaryCrossEntropy": lambda y, labels: F.binary_cross_entropy_with_logits(y, labels),
    "MSE": lambda y, labels: F.mse_loss(y, labels),
    "L1": lambda y, labels: F.l1_loss(y, labels),
    "Huber": lambda y, labels, delta: F.huber_loss(y, labels, delta=delta),
    "KLDivergence": divergence,
    "CTC": ctc,
}


def train(optimizer, loss_of):
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses.append(loss_of())
        losses[-1].backward()
        optimizer.step()
    return [round(loss.item(), 7) for loss in losses]


def run(optimizer, settings, loss, options, inputs):
    w = torch.tensor(WEIGHTS["w"], requires_grad=True)
    b = torch.tensor(WEIGHTS["b"], requires_grad=True)
    given = {name: torch.tensor(value) for name, value in inputs.items()}
    losses = train(
        getattr(torch.optim, optimizer)([w, b], **settings),
        lambda: FORMULAS[loss](torch.tensor(X) @ w + b, **given, **options),
    )
    return {"losses": losses, "w": [round(value, 7) for value in w.flatten().tolist()]}


class Fresh(nn.Module):
    """Equal norms, zero biases and a tied embedding."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, 8)
        self.head = nn.Linear(8, 40, bias=False)
        self.blocks = nn.ModuleList(
            nn.ModuleDict({"norm": nn.LayerNorm(8), "query": nn.Linear(8, 8)}) for _ in range(2)
        )
        self.conv = nn.Conv1d(8, 8, 1)
        self.groups = nn.GroupNorm(2, 8)
        self.summary = nn.Linear(8, 8)
        self.head.weight = self.embedding.weight
        for layer in (self.conv, self.summary, *(block.query for block in self.blocks)):
            nn.init.zeros_(layer.bias)

    def forward(self, input_ids):
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = x + block.query(block.norm(x)).tanh()
        x = self.groups(self.conv(x.transpose(1, 2))).transpose(1, 2)
        return self.head(x + self.summary(x.mean(1))[:, None])


def fresh():
    torch.manual_seed(0)
    model = Fresh().eval()
    tokens = torch.tensor(TOKENS)
    names = {"input_names": ["input_ids"], "output_names": ["y"]}
    for name in ("default", "legacy"):
        path = HERE / f"{name}.onnx"
        torch.onnx.export(
            model, (tokens,), path, dynamo=name == "default", external_data=False, **names
        )
        exported = onnx.load(path)
        for node in exported.graph.node:
            kept = [entry for entry in node.metadata_props if "stack_trace" not in entry.key]
            onnx.helper.set_metadata_props(node, {entry.key: entry.value for entry in kept})
        onnx.save(exported, path)
    count = sum(parameter.numel() for parameter in model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    return {
        "count": count,
        "losses": train(optimizer, lambda: FORMULAS["NextToken"](model(tokens), tokens)),
    }


if __name__ == "__main__":
    runs = {
        "optimizers": [run(*case, "MSE", {}, {"labels": TARGETS}) for case in OPTIMIZERS],
        "losses": [run("SGD", {"lr": 0.3}, *case) for case in LOSSES],
        "fresh": fresh(),
    }
    (HERE / "runs.json").write_text(json.dumps(runs) + "\n")
