"""The task speech on Whisper-tiny, with Transformers' model."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

from bench.tasks.seq2seq import SPARE_TOKENS
from bench.tasks.speech import RATE, Clip, error_rates, read_clips
from bench.tasks.training import fit, parse_recipe

WHISPER = "openai/whisper-tiny"


def load_processor() -> Any:
    processor = AutoProcessor.from_pretrained(WHISPER)
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    return processor


def labels_of(processor: Any, clips: Sequence[Clip]) -> Tensor:
    """The model puts the start token back in front of the decoder's input."""
    tokens = processor.tokenizer([clip.text for clip in clips], padding=True, return_tensors="pt")
    labels: Tensor = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)
    return labels[:, 1:]


def encode(processor: Any, clips: Sequence[Clip]) -> dict[str, Tensor]:
    samples = [clip.samples for clip in clips]
    features = processor.feature_extractor(samples, sampling_rate=RATE, return_tensors="pt")
    return {"input_features": features.input_features, "labels": labels_of(processor, clips)}


def main() -> None:
    recipe = parse_recipe("Tune Whisper-tiny in PyTorch.")
    processor = load_processor()
    model = AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER).eval()
    held_out = read_clips(recipe.validation)
    most_tokens = 2 * labels_of(processor, held_out).shape[1] + SPARE_TOKENS

    def loss_of(batch: list[Clip]) -> Tensor:
        loss: Tensor = model(**encode(processor, batch), use_cache=False).loss
        return loss

    def evaluate() -> dict[str, float]:
        texts = []
        for start in range(0, len(held_out), recipe.batch_size):
            batch = encode(processor, held_out[start : start + recipe.batch_size])
            model(**batch)
            features = batch["input_features"]
            tokens = model.generate(features, language="en", max_new_tokens=most_tokens)
            texts += processor.batch_decode(tokens, skip_special_tokens=True)
        return error_rates([clip.text for clip in held_out], texts)

    fit(recipe, model, read_clips(recipe.data), loss_of=loss_of, evaluate=evaluate)


if __name__ == "__main__":
    main()
