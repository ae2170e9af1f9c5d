"""LoRA on SmolLM2-135M, on chats of mixed lengths: whaam against Transformers with PEFT.

    python -m bench.lora [--steps N] [--batch-size N] [--threads N] [--by-length]

Both start from the same adapters, and take the same padded batches with the same optimiser. Each
runs in a process of its own, whose peak memory includes its imports and writing its result.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from bench.job import ROOT, Batch
from bench.worker import memory_mb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 8
ALPHA = 16
LEARNING_RATE = 2e-4
IGNORED_LABEL = -100
# These compile, and are left out of the time.
WARM_UP_STEPS = 2

SUBJECTS = ["The baker", "A small boat", "My neighbour", "The old clock", "Every student"]
VERBS = ["waits beside", "looks for", "talks about", "walks past", "forgets"]
OBJECTS = ["the harbour wall", "a green door", "the last train", "seven apples", "the library"]


@dataclass(frozen=True)
class Settings:
    """What both engines are given."""

    steps: int = 12
    batch_size: int = 8
    threads: int = 2
    by_length: bool = False


@dataclass(frozen=True)
class Result:
    """What one engine has done."""

    losses: list[float]
    tokens_per_second: float
    peak_mb: float


def chats(count: int) -> list[list[dict[str, str]]]:
    """Make chats whose answers have from 1 to 30 sentences, and mostly few."""
    rng = np.random.default_rng(0)

    def text(sentences: int) -> str:
        words = [SUBJECTS, VERBS, OBJECTS]
        return " ".join(
            " ".join(rng.choice(part) for part in words) + "." for _ in range(sentences)
        )

    made = []
    for _ in range(count):
        question = text(int(rng.integers(1, 4))) + " What happens next?"
        answer = text(int(np.clip(rng.lognormal(2.0, 0.8), 1, 30)))
        made.append(
            [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        )
    return made


def padded_batches(settings: Settings) -> list[Batch]:
    """Tokenise the chats with Transformers. Only the answers have labels."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    examples = []
    for chat in chats(settings.steps * settings.batch_size):
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        examples.append((ids, len(prompt)))
    if settings.by_length:
        examples.sort(key=lambda example: len(example[0]))

    batches = []
    for step in np.random.default_rng(0).permutation(settings.steps):
        rows = examples[step * settings.batch_size :][: settings.batch_size]
        shape = (len(rows), max(len(ids) for ids, _ in rows))
        tokens = np.full(shape, tokenizer.pad_token_id)
        mask = np.zeros(shape, np.int64)
        labels = np.full(shape, IGNORED_LABEL)
        for row, (ids, prompt_length) in enumerate(rows):
            tokens[row, : len(ids)] = ids
            mask[row, : len(ids)] = 1
            labels[row, prompt_length : len(ids)] = ids[prompt_length:]
        batches.append({"input_ids": tokens, "attention_mask": mask, "labels": labels})
    return batches


Step = Callable[[Batch], float]
Finish = Callable[[], None]


def start_whaam(folder: Path, model_file: str, threads: int) -> tuple[Step, Finish]:
    """Make a trainer, and leave its first adapters in ``folder`` for PEFT."""
    import whaam

    trainer = whaam.Trainer(
        model_file,
        loss=whaam.NextToken("logits"),
        optimizer=whaam.AdamW(lr=LEARNING_RATE),
        lora=whaam.LoRA(rank=RANK, alpha=ALPHA),
        threads=threads,
    )
    trainer.save_adapter(folder / "start", format="peft")
    return lambda batch: trainer.step(batch)["loss"], lambda: trainer.export(folder / "tuned.onnx")


def start_peft(folder: Path, _model_file: str, threads: int) -> tuple[Step, Finish]:
    """Load the model in float32, with the adapters that whaam started from."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, folder / "start", is_trainable=True).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LEARNING_RATE, fused=True)

    def step(batch: Batch) -> float:
        tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
        loss = model(**tensors, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step, lambda: model.save_pretrained(folder / "tuned")


ENGINES = {"whaam": start_whaam, "peft": start_peft}


def work(engine: str, folder_name: str, model_file: str, threads: str) -> None:
    """Train on the batches in the folder, and write the result there."""
    folder = Path(folder_name)
    batches = [dict(np.load(file)) for file in sorted(folder.glob("*.npz"))]
    step, finish = ENGINES[engine](folder, model_file, int(threads))
    losses = [float(step(batch)) for batch in batches[:WARM_UP_STEPS]]

    started = time.perf_counter()
    losses += [float(step(batch)) for batch in batches[WARM_UP_STEPS:]]
    seconds = time.perf_counter() - started
    finish()
    tokens = sum(int(batch["attention_mask"].sum()) for batch in batches[WARM_UP_STEPS:])
    result = Result(losses, tokens / seconds, memory_mb("VmHWM"))
    (folder / f"{engine}.json").write_text(json.dumps(asdict(result)))


def race(settings: Settings) -> dict[str, Result]:
    """Run each engine in turn."""
    from bench import workloads

    model_file = workloads.model_file("smollm2")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for step, batch in enumerate(padded_batches(settings)):
            np.savez(Path(folder, f"{step:06}.npz"), allow_pickle=False, **batch)
        for engine in ENGINES:
            code = "import sys; from bench.lora import work; work(*sys.argv[1:])"
            arguments = [engine, folder, str(model_file), str(settings.threads)]
            subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, check=True)
            results[engine] = Result(**json.loads(Path(folder, f"{engine}.json").read_text()))
    return results


def describe(results: dict[str, Result]) -> str:
    """Say how the two compare."""
    lines = [
        f"{engine}: {result.tokens_per_second:.0f} tokens a second, {result.peak_mb:.0f} MB, "
        f"loss {result.losses[0]:.4f} to {result.losses[-1]:.4f}"
        for engine, result in results.items()
    ]
    ours = results["whaam"]
    theirs = results["peft"]
    lines.append(
        f"whaam is {ours.tokens_per_second / theirs.tokens_per_second:.2f} times as fast, in "
        f"{ours.peak_mb / theirs.peak_mb:.0%} of the memory, and the losses differ by at most "
        f"{np.abs(np.subtract(ours.losses, theirs.losses)).max():.1e}"
    )
    return "\n".join(lines)


def main() -> None:
    """Read the command line, race, and print the result."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description="Race whaam's LoRA against PEFT's.")
    parser.add_argument("--steps", type=int, default=Settings.steps)
    parser.add_argument("--batch-size", type=int, default=Settings.batch_size)
    parser.add_argument("--threads", type=int, default=Settings.threads)
    parser.add_argument("--by-length", action="store_true", help="batch chats of like length")
    settings = Settings(**vars(parser.parse_args()))
    if settings.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be above {WARM_UP_STEPS}")
    print(describe(race(settings)))


if __name__ == "__main__":
    main()
