"""Writes what Transformers, sacreBLEU and jiwer compute for the models of ``make_models.py``."""

import json
import sys
from pathlib import Path

import jiwer
import numpy as np
import sacrebleu
import soundfile
import torch
import transformers
from make_models import build

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))

import sequence_data as data  # noqa: E402

CLIPS = [data.clip(number) for number in range(len(data.TRANSCRIPTS))]
SGD_RATE = 0.5


def labels_of(encoding):
    return encoding.input_ids.masked_fill(encoding.attention_mask == 0, -100)


def translation(name):
    model, tokenizer, _ = build(name)
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    inputs = tokenizer(data.SOURCES, **options)
    labels = labels_of(tokenizer(data.TARGETS, **options))
    loss = model(**inputs, labels=labels).loss

    # An evaluation lets a text grow to twice the longest target, and 16 tokens more.
    forced = int(model.generation_config.forced_bos_token_id is not None)
    most = 2 * labels.shape[1] + 16 + forced
    most = min(most, getattr(model.config, "max_position_embeddings", most + 1) - 1)
    tokens = model.generate(**inputs, max_new_tokens=most, use_cache=False)
    texts = [text.strip() for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)]

    loss.backward()
    torch.optim.SGD(model.parameters(), lr=SGD_RATE).step()
    return {
        "loss": loss.item(),
        "loss_after_step": model(**inputs, labels=labels).loss.item(),
        "tokens": tokens[:, 1 + forced :].tolist(),
        "texts": texts,
        "chrf": sacrebleu.corpus_chrf(texts, [data.TARGETS]).score,
    }


def error_rates(expected, texts):
    return {"texts": texts, "wer": jiwer.wer(expected, texts), "cer": jiwer.cer(expected, texts)}


def whisper():
    model, processor, _ = build("whisper")
    inputs = processor(CLIPS, sampling_rate=data.RATE, return_tensors="pt")
    rows = []
    for text, language in zip(data.TRANSCRIPTS, data.LANGUAGES, strict=True):
        processor.tokenizer.set_prefix_tokens(language, "transcribe")
        rows.append(torch.tensor(processor.tokenizer(text).input_ids[1:]))
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)

    def transcribe(language):
        tokens = model.generate(**inputs, language=language, task="transcribe", max_new_tokens=20)
        return [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]

    return error_rates(data.TRANSCRIPTS, transcribe(data.LANGUAGES)) | {
        "loss": model(**inputs, labels=labels).loss.item(),
        "texts_when_detecting": transcribe(None),
    }


def wav2vec2(name):
    model, processor, _ = build(name)
    alone = [processor(clip, sampling_rate=data.RATE, return_tensors="pt") for clip in CLIPS]
    rows = [{"input_values": inputs.input_values[0]} for inputs in alone]
    batch = processor.feature_extractor.pad(rows, return_tensors="pt")
    expected = [text.upper() for text in data.TRANSCRIPTS]
    labels = labels_of(processor.tokenizer(expected, padding=True, return_tensors="pt"))
    texts = [processor.decode(model(**inputs).logits[0].argmax(-1)) for inputs in alone]
    texts = [text.replace("<unk>", "").strip() for text in texts]
    return error_rates(expected, texts) | {"loss": model(**batch, labels=labels).loss.item()}


def clip_classifier():
    model, extractor, _ = build("clip-classifier")
    inputs = extractor(CLIPS[0], sampling_rate=data.RATE, return_tensors="pt")
    return {"logits": model(**inputs).logits[0].tolist()}


def features(extractor):
    """Some of the values for the first clip, from where it sounds to where it is padded."""
    [values] = extractor(CLIPS[0], sampling_rate=data.RATE).values()
    return np.asarray(values[0], np.float64)[:80:3, :80:3].round(5).tolist()


def write_compressed_clips():
    for name, rate, subtype in [("chord.flac", 22050, "PCM_24"), ("chord.mp3", 44100, None)]:
        samples = data.chord(np.arange(rate // 5) / rate)
        channels = np.stack([1.5 * samples, 0.5 * samples], axis=1)
        soundfile.write(HERE / name, channels, rate, subtype)


if __name__ == "__main__":
    results = {
        "t5": translation("t5"),
        "bart": translation("bart"),
        "whisper": whisper(),
        "wav2vec2": wav2vec2("wav2vec2"),
        "wav2vec2-masked": wav2vec2("wav2vec2-masked"),
        "clip-classifier": clip_classifier(),
        "WhisperFeatureExtractor": features(transformers.WhisperFeatureExtractor()),
        "ASTFeatureExtractor": features(transformers.ASTFeatureExtractor()),
    }
    (HERE / "results.json").write_text(json.dumps(results) + "\n")
    write_compressed_clips()
