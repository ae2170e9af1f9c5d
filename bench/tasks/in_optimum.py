"""Exports models with Optimum, and has it write texts with a folder in ONNX Runtime.

Optimum needs an older Transformers than the other peers, so it runs in a process of its own, from
the folder ``target/optimum`` or ``$OPTIMUM_SITE``. It is installed there when it is first needed.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from bench.job import ROOT

SITE = Path(os.environ.get("OPTIMUM_SITE", ROOT / "target" / "optimum"))
EXPORTS = ROOT / "target" / "optimum-exports"
PACKAGES = ["optimum==2.3.1", "optimum-onnx==0.1.0", "transformers==4.57.6"]
PACKAGES += ["huggingface_hub==0.36.2", "tokenizers==0.22.2", "requests", "urllib3"]
PACKAGES += ["certifi", "charset_normalizer"]
MOST_TOKENS = 64


def environment() -> dict[str, str]:
    """Return the variables under which Python and ``optimum-cli`` find Optimum."""
    if not SITE.exists():
        install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", str(SITE)]
        subprocess.run([*install, *PACKAGES], check=True)
    programs = [str(SITE / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    modules = [str(SITE), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PATH": os.pathsep.join(programs), "PYTHONPATH": os.pathsep.join(modules)}


def exported(name: str) -> Path:
    """Return the folder that Optimum makes of a published model."""
    folder = EXPORTS / name.split("/")[-1]
    if not folder.exists():
        command = ["optimum-cli", "export", "onnx", "--model", name, str(folder)]
        subprocess.run(command, env=environment(), check=True)
    return folder


def texts_of(folder: Path, table: Path) -> list[str]:
    """Return the greedy text for each row of ``table``."""
    command = [sys.executable, "-m", __spec__.name, str(folder), str(table)]
    printed = subprocess.check_output(command, cwd=ROOT, env=environment(), text=True)
    texts: list[str] = json.loads(printed.splitlines()[-1])
    return [text.strip() for text in texts]


def translate(folder: Path, table: Path) -> list[str]:
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    from bench.tasks.phrases import read_rows

    tokenizer = AutoTokenizer.from_pretrained(folder, clean_up_tokenization_spaces=False)
    sources = [row["source"] for row in read_rows(table)]
    inputs = tokenizer(sources, padding=True, return_tensors="pt")
    model = ORTModelForSeq2SeqLM.from_pretrained(folder)
    tokens = model.generate(**inputs, max_new_tokens=MOST_TOKENS)
    return list(tokenizer.batch_decode(tokens, skip_special_tokens=True))


def transcribe(folder: Path, table: Path) -> list[str]:
    from optimum.onnxruntime import ORTModelForCTC, ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    from bench.tasks.speech import RATE, read_clips

    generates = (folder / "encoder_model.onnx").exists()
    model = (ORTModelForSpeechSeq2Seq if generates else ORTModelForCTC).from_pretrained(folder)
    processor = AutoProcessor.from_pretrained(folder)
    texts = []
    for clip in read_clips(table):
        inputs = processor(clip.samples, sampling_rate=RATE, return_tensors="pt")
        if generates:
            tokens = model.generate(**inputs, language="en", max_new_tokens=MOST_TOKENS)
            texts.append(processor.decode(tokens[0], skip_special_tokens=True))
        else:
            texts.append(processor.decode(model(**inputs).logits[0].argmax(-1)))
    return texts


if __name__ == "__main__":
    folder, table = map(Path, sys.argv[1:])
    hears = (folder / "preprocessor_config.json").exists()
    print(json.dumps((transcribe if hears else translate)(folder, table)))
