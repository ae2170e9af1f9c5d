"""Generation from int4 folders of ONNX Runtime GenAI's builder: whaam against GenAI itself.

    python -m bench.generate [FOLDER...] [--threads N] [--gguf FILE...]

Without a folder, it builds those of SmolLM2-135M and -360M. Both engines read the same random
tokens, and then decode greedily. Files for ``--gguf`` are timed by llama.cpp's ``llama-bench``,
which must be on the path.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.job import ROOT

REPOSITORIES = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
FOLDERS = ROOT / "target" / "workloads" / "cached"
PROMPT_LENGTHS = [128, 2000]
NEW_TOKENS = 48
ROUNDS = 3
# All the models' vocabularies have these, and none is special.
TOKEN_RANGE = (100, 10_000)


@dataclass(frozen=True)
class Rates:
    """Tokens a second, until the first new token and after it."""

    prompt: float
    generation: float


Engine = Callable[[list[int]], Rates]


def built_by_genai(repository: str, precision: str) -> Path:
    """Return the builder's folder for a model on the hub, building it on first use."""
    from huggingface_hub import snapshot_download

    folder = FOLDERS / f"{repository.partition('/')[2]}-{precision}"
    if not (folder / "tokenizer.json").exists():
        source = snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"])
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        paths = ["-i", source, "-o", str(folder), "-c", str(FOLDERS / "scratch")]
        subprocess.run([*builder, "-p", precision, *paths], stdout=sys.stderr, check=True)
    return folder


def start_whaam(folder: Path, threads: int) -> Engine:
    """Compile the folder's model."""
    import whaam

    generator = whaam.Generator(folder, threads=threads)

    def generate(prompt: list[int]) -> Rates:
        reply = generator.generate(prompt, max_tokens=NEW_TOKENS)
        if len(reply.tokens) < NEW_TOKENS // 4:
            sys.exit("the reply ended too soon to be timed")
        return Rates(reply.prompt_tokens_per_second, reply.tokens_per_second)

    return generate


def start_genai(folder: Path, threads: int) -> Engine:
    """Load the folder's model."""
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    session_options = {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session_options}}}))
    model = genai.Model(config)

    def generate(prompt: list[int]) -> Rates:
        parameters = genai.GeneratorParams(model)
        length = len(prompt) + NEW_TOKENS
        parameters.set_search_options(do_sample=False, min_length=length, max_length=length + 1)
        generator = genai.Generator(model, parameters)
        started = time.perf_counter()
        generator.append_tokens(prompt)
        generator.generate_next_token()
        has_first = time.perf_counter()
        for _ in range(NEW_TOKENS - 1):
            generator.generate_next_token()
        later_seconds = time.perf_counter() - has_first
        return Rates(len(prompt) / (has_first - started), (NEW_TOKENS - 1) / later_seconds)

    return generate


def race(folder: Path, threads: int) -> None:
    """Print each engine's median rates. They take turns, and the first round only warms up."""
    engines = {"whaam": start_whaam(folder, threads), "GenAI": start_genai(folder, threads)}
    for length in PROMPT_LENGTHS:
        # A phrase that repeats is continued, where noise would soon be ended.
        phrase = np.random.default_rng(0).integers(*TOKEN_RANGE, 16)
        prompt = np.resize(phrase, length).tolist()
        rounds: dict[str, list[Rates]] = {name: [] for name in engines}
        for _ in range(1 + ROUNDS):
            for name, engine in engines.items():
                rounds[name].append(engine(prompt))
        for name, (_, *timed) in rounds.items():
            prompt_rate = statistics.median(rates.prompt for rates in timed)
            generation_rate = statistics.median(rates.generation for rates in timed)
            show(f"{folder.name}, {name}", length, Rates(prompt_rate, generation_rate))


def time_llama_cpp(file: Path, threads: int) -> None:
    """Print llama-bench's rates for the shortest prompt."""
    length = PROMPT_LENGTHS[0]
    sizes = ["-p", length, "-n", NEW_TOKENS, "-r", ROUNDS, "-t", threads]
    command = ["llama-bench", "-m", str(file), "-o", "json", *map(str, sizes)]
    reading, writing = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    show(f"{file.name}, llama.cpp", length, Rates(reading["avg_ts"], writing["avg_ts"]))


def show(name: str, length: int, rates: Rates) -> None:
    """Print one line of the result."""
    print(
        f"{name}: a prompt of {length} at {rates.prompt:.0f} tokens a second, "
        f"and then {rates.generation:.1f}",
        flush=True,
    )


def main() -> None:
    """Read the command line, and race."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description="Race whaam's generation against GenAI's.")
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--gguf", nargs="*", type=Path, default=[])
    given = parser.parse_args()
    for folder in given.folders or [built_by_genai(name, "int4") for name in REPOSITORIES]:
        race(folder, given.threads)
    for file in given.gguf:
        time_llama_cpp(file, given.threads)


if __name__ == "__main__":
    main()
