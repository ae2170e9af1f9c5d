"""The task speech on wav2vec2, with Transformers' model."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import AutoModelForCTC, AutoProcessor

from bench.tasks.speech import RATE, Clip, error_rates, read_clips
from bench.tasks.training import fit, parse_recipe

WAV2VEC2 = "facebook/wav2vec2-base-960h"


def load_model() -> Any:
    """Without dropout or masked frames, which the exported file lacks too."""
    model = AutoModelForCTC.from_pretrained(WAV2VEC2, ctc_loss_reduction="mean").eval()
    model.freeze_feature_encoder()
    return model


def encode(processor: Any, clips: Sequence[Clip]) -> dict[str, Tensor]:
    """Each clip is normalised alone, and then padded."""
    extractor = processor.feature_extractor
    alone = [extractor(clip.samples, sampling_rate=RATE).input_values[0] for clip in clips]
    batch = extractor.pad({"input_values": alone}, return_tensors="pt")
    texts = [clip.text.upper() for clip in clips]
    tokens = processor.tokenizer(texts, padding=True, return_tensors="pt")
    labels = tokens.input_ids.masked_fill(
        tokens.input_ids == processor.tokenizer.pad_token_id, -100
    )
    return {"input_values": batch.input_values, "labels": labels}


def main() -> None:
    recipe = parse_recipe("Tune wav2vec2 in PyTorch.")
    processor = AutoProcessor.from_pretrained(WAV2VEC2)
    model = load_model()
    held_out = read_clips(recipe.validation)

    def loss_of(batch: list[Clip]) -> Tensor:
        loss: Tensor = model(**encode(processor, batch)).loss
        return loss

    def evaluate() -> dict[str, float]:
        for start in range(0, len(held_out), recipe.batch_size):
            loss_of(held_out[start : start + recipe.batch_size])
        # Padding changes what this model hears, so each clip is transcribed alone.
        logits = [model(encode(processor, [clip])["input_values"]).logits[0] for clip in held_out]
        texts = [processor.decode(frames.argmax(-1)) for frames in logits]
        return error_rates([clip.text.upper() for clip in held_out], texts)

    fit(
        recipe,
        model,
        read_clips(recipe.data),
        loss_of=loss_of,
        evaluate=evaluate,
        length_of=lambda clip: len(clip.samples),
    )


if __name__ == "__main__":
    main()
