"""Real models, exported to ONNX the way ordinary PyTorch users export them.

``python -m bench.zoo OUT [NAME...] [--legacy]`` writes each ``OUT/NAME.onnx`` that is missing.
``MODELS`` gives the PyTorch module behind a file, and seeded data for it.

The default exporter stores the name of each module's class in the file, and the path, number and
text of each line of ``forward``. So moving one changes a file's bytes, though not its model.
"""

import argparse
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Sample:
    """One random batch. The labels index the last axis of the logits."""

    inputs: tuple[Tensor, ...]
    labels: Tensor


Sampler = Callable[[torch.Generator, int, int], Sample]
"""Draws a batch, given its size and the length of its sequences."""
Axes = Mapping[int, str]

BATCH: Axes = {0: "batch"}
SEQUENCE: Axes = {0: "batch", 1: "sequence"}


@dataclass(frozen=True)
class Workload:
    """A model, a source of data for it, and the dynamic axes of each named input."""

    factory: Callable[[], nn.Module]
    sampler: Sampler
    inputs: Mapping[str, Axes]

    @property
    def input_names(self) -> list[str]:
        """The graph's inputs, in the order the module takes them."""
        return list(self.inputs)

    def build(self) -> nn.Module:
        """Return the module in eval mode, with the same weights on every call."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self.factory().eval()

    def example(self, batch: int = 2, sequence: int = 16, seed: int = 0) -> Sample:
        """Return a random batch, the same one for the same seed."""
        return self.sampler(torch.Generator().manual_seed(seed), batch, sequence)


def mlp() -> nn.Module:
    """Three linear layers, for flattened 28 x 28 pictures."""
    return nn.Sequential(
        nn.Linear(784, 1024),
        nn.ReLU(),
        nn.Linear(1024, 1024),
        nn.ReLU(),
        nn.Linear(1024, 10),
    )


class Logits(nn.Module):
    """Give a Transformers model positional tensor inputs and a single tensor output."""

    def __init__(self, task: str, repo: str, *names: str, **config: object) -> None:
        super().__init__()
        import transformers

        auto = getattr(transformers, f"AutoModel{task}")
        self.model = auto.from_pretrained(repo, dtype=torch.float32, **config)
        self.names = names

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


class Tagger(nn.Module):
    """An embedding, two recurrent layers and a label for every token."""

    def __init__(self, cell: type[nn.LSTM | nn.GRU] = nn.LSTM) -> None:
        super().__init__()
        self.embed = nn.Embedding(10_000, 128)
        self.rnn = cell(128, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, 17)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.head(self.rnn(self.embed(input_ids))[0])


def cnn() -> nn.Module:
    """Two convolutions and two linear layers, for 28 x 28 pictures."""

    def block(in_channels: int, out_channels: int) -> list[nn.Module]:
        return [
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]

    head = [nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*block(1, 32), *block(32, 64), *head)


def resnet18() -> nn.Module:
    """ResNet-18, with the weights that timm trained on ImageNet."""
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True)


def untrained(name: str, **options: object) -> nn.Module:
    """A torchvision model with random weights, each BatchNorm scaled to fit its input.

    With the initial running variance, MobileNet's eval-mode logits are about 1e-9, and
    any comparison with an absolute tolerance would pass.
    """
    import torchvision

    def scale_to_input(norm: nn.BatchNorm2d, args: tuple[Tensor, ...]) -> None:
        norm.running_var.fill_(args[0].square().mean())

    module = torchvision.models.get_model(name, **options).eval()
    with torch.no_grad(), ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_pre_hook(scale_to_input))
        module(torch.randn(1, 3, 224, 224))
    return module


def images(*shape: int, classes: int) -> Sampler:
    """Sample normal noise of the given shape, with one label per example."""

    def sample(rng: torch.Generator, batch: int, _sequence: int) -> Sample:
        pixels = torch.randn(batch, *shape, generator=rng)
        return Sample((pixels,), torch.randint(classes, (batch,), generator=rng))

    return sample


def tokens(vocab: int, classes: int, *, per_token: bool = False, masked: bool = True) -> Sampler:
    """Sample token ids; with ``masked``, every second row ends in padding."""

    def sample(rng: torch.Generator, batch: int, sequence: int) -> Sample:
        ids = torch.randint(1, vocab, (batch, sequence), generator=rng)
        labels = torch.randint(classes, ids.shape if per_token else (batch,), generator=rng)

        padding_start = sequence - sequence // 4
        mask = torch.ones_like(ids)
        mask[1::2, padding_start:] = 0
        return Sample((ids, mask) if masked else (ids,), labels)

    return sample


def text(task: str, repo: str, sampler: Sampler, **config: object) -> Workload:
    """A Transformers text model that takes token ids and a padding mask."""
    inputs = {"input_ids": SEQUENCE, "attention_mask": SEQUENCE}
    return Workload(lambda: Logits(task, repo, *inputs, **config), sampler, inputs)


IMAGENET = images(3, 224, 224, classes=1000)
TAGGED_TOKENS = tokens(10_000, 17, per_token=True, masked=False)

# The nine workloads of the benchmark.
ZOO: dict[str, Workload] = {
    "mlp": Workload(mlp, images(784, classes=10), {"x": BATCH}),
    "cnn": Workload(cnn, images(1, 28, 28, classes=10), {"x": BATCH}),
    "resnet18": Workload(resnet18, IMAGENET, {"x": BATCH}),
    "mobilenet_v2": Workload(lambda: untrained("mobilenet_v2"), IMAGENET, {"x": BATCH}),
    "vit": Workload(
        lambda: Logits("ForImageClassification", "google/vit-base-patch16-224", "pixel_values"),
        IMAGENET,
        {"pixel_values": BATCH},
    ),
    "minilm": text(
        "ForSequenceClassification",
        "sentence-transformers/all-MiniLM-L6-v2",
        tokens(30_522, 2),
        num_labels=2,
    ),
    "distilbert": text(
        "ForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        tokens(30_522, 2),
    ),
    "distilgpt2": text(
        "ForCausalLM",
        "distilbert/distilgpt2",
        tokens(50_257, 50_257, per_token=True),
        use_cache=False,
    ),
    "lstm": Workload(
        Tagger,
        TAGGED_TOKENS,
        {"input_ids": SEQUENCE},
    ),
}

# Further models, which the benchmark runs only when they are named.
OTHERS: dict[str, Workload] = {
    "efficientnet_b0": Workload(lambda: untrained("efficientnet_b0"), IMAGENET, {"x": BATCH}),
    "smollm2": text(
        "ForCausalLM",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        tokens(49_152, 49_152, per_token=True),
        use_cache=False,
    ),
    "gru": Workload(
        lambda: Tagger(nn.GRU),
        TAGGED_TOKENS,
        {"input_ids": SEQUENCE},
    ),
}


class Segmenter(nn.Module):
    """LR-ASPP, with the classes on the last axis."""

    def __init__(self) -> None:
        super().__init__()
        self.model = untrained("lraspp_mobilenet_v3_large", weights_backbone=None)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)["out"].permute(0, 2, 3, 1)


def perturbed(module: nn.Module) -> nn.Module:
    """Make all parameters differ, so that the exporter neither merges nor deletes any."""
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) / 100
    return module


def speech(rng: torch.Generator, batch: int, sequence: int) -> Sample:
    """Sample spectrograms, and the tokens of their transcripts."""
    transcript = tokens(50_000, 50_000, per_token=True, masked=False)(rng, batch, sequence)
    spectrogram = torch.randn(batch, 80, 3000, generator=rng)
    return Sample((spectrogram, *transcript.inputs), transcript.labels)


def translation(rng: torch.Generator, batch: int, sequence: int) -> Sample:
    """Sample tokens for an encoder, and give the decoder the same ones backwards."""
    source = tokens(32_000, 32_000, per_token=True)(rng, batch, sequence)
    ids, mask = source.inputs
    return Sample((ids, mask, ids.flip(1)), source.labels)


def labelled_everywhere(*places: int, classes: int) -> Sampler:
    """Sample pictures, with a label for each query or pixel."""

    def sample(rng: torch.Generator, batch: int, sequence: int) -> Sample:
        labels = torch.randint(classes, (batch, *places), generator=rng)
        return Sample(IMAGENET(rng, batch, sequence).inputs, labels)

    return sample


def pretrained(
    task: str, repo: str, sampler: Sampler, inputs: Mapping[str, Axes], **config: object
) -> Workload:
    """Any Transformers model, with the named inputs."""
    return Workload(lambda: Logits(task, repo, *inputs, **config), sampler, inputs)


# Kinds of model that the nine lack, to check the coverage of ops.
KINDS: dict[str, Workload] = {
    "detr": pretrained(
        "ForObjectDetection",
        "facebook/detr-resnet-50",
        labelled_everywhere(100, classes=92),
        {"pixel_values": BATCH},
    ),
    "whisper": pretrained(
        "ForSpeechSeq2Seq",
        "openai/whisper-tiny",
        speech,
        {"input_features": BATCH, "decoder_input_ids": SEQUENCE},
        use_cache=False,
    ),
    "t5": pretrained(
        "ForSeq2SeqLM",
        "google-t5/t5-small",
        translation,
        dict.fromkeys(["input_ids", "attention_mask", "decoder_input_ids"], SEQUENCE),
        use_cache=False,
        # PyTorch cannot export its fused attention for this model.
        attn_implementation="eager",
    ),
    "smollm2": OTHERS["smollm2"],
    "lraspp": Workload(Segmenter, labelled_everywhere(224, 224, classes=21), {"x": BATCH}),
    "swin": Workload(lambda: perturbed(untrained("swin_t")), IMAGENET, {"x": BATCH}),
}
MODELS = ZOO | OTHERS | KINDS | {"smollm2_long": OTHERS["smollm2"]}


def export(workload: Workload, path: Path, *, legacy: bool = False) -> None:
    """Write ``path`` and its external data, leaving nothing behind on failure."""
    module = workload.build()
    sample = workload.example()
    axes = {name: dict(dims) for name, dims in workload.inputs.items()}
    if legacy:
        axes["logits"] = dict(SEQUENCE if sample.labels.ndim == 2 else BATCH)
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": axes}
    else:
        shapes = tuple(axes.values())
        # Logits takes all its inputs as one variadic argument.
        options = {"dynamic_shapes": (shapes,) if isinstance(module, Logits) else shapes}
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        torch.onnx.export(
            module,
            sample.inputs,
            Path(scratch, path.name),
            input_names=workload.input_names,
            output_names=["logits"],
            **options,
        )
        # The model comes last, so that it never exists without its external data.
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == path.name):
            file.replace(path.with_name(file.name))


def main(zoo: Mapping[str, Workload]) -> int:
    """Export the models named on the command line; return 1 if any of them failed."""
    parser = argparse.ArgumentParser(description="Export real models to ONNX.")
    parser.add_argument("out", type=Path, help="folder for the .onnx files")
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(zoo)}")
    parser.add_argument("--legacy", action="store_true", help="TorchScript exporter, opset 17")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in zoo]:
        parser.error(f"unknown model: {', '.join(unknown)}")
    args.out.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in args.names or zoo:
        path = args.out / f"{name}.onnx"
        try:
            if not path.exists():
                export(zoo[name], path, legacy=args.legacy)
            print(f"ready  {path}", flush=True)
        except Exception:  # One broken export must not stop the others.
            traceback.print_exc()
            print(f"FAILED {path}", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(MODELS))
