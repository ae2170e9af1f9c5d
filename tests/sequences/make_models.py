"""Writes small random models of translation and speech with Optimum's exporter."""

import json
import os
import shutil
import string
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import tokenizers
import torch
import transformers
from optimum.exporters.onnx import onnx_export_from_model

HERE = Path(__file__).parent
WHISPER_PREFIX = [
    "startoftranscript",
    "en",
    "zh",
    "de",
    "translate",
    "transcribe",
    "startofprev",
    "notimestamps",
]


def unlike_fresh(model):
    """Norms and biases start equal, which those of a trained model are not."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def letter_tokenizer(specials, template):
    vocabulary = [*specials, "▁", *string.ascii_lowercase, *string.digits]
    model = tokenizers.models.Unigram([(token, -1.0) for token in vocabulary], unk_id=2)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(specials)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[(token, id) for id, token in enumerate(specials)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )


def t5():
    tokenizer = letter_tokenizer(["<pad>", "</s>", "<unk>"], "$A </s>")
    config = transformers.T5Config(
        vocab_size=len(tokenizer),
        d_model=24,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_decoder_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
    )
    model = transformers.T5ForConditionalGeneration(config)
    # With large tied embeddings, a random T5 only repeats its last token.
    model.shared.weight.data *= 0.1
    return model, tokenizer, "text2text-generation"


def bart():
    tokenizer = letter_tokenizer(["<pad>", "</s>", "<unk>", "<s>"], "<s> $A </s>")
    config = transformers.BartConfig(
        vocab_size=len(tokenizer),
        d_model=16,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=24,
        decoder_ffn_dim=24,
        max_position_embeddings=48,
        init_std=0.3,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=3,
        decoder_start_token_id=1,
        forced_bos_token_id=3,
        forced_eos_token_id=None,
    )
    return transformers.BartForConditionalGeneration(config), tokenizer, "text2text-generation"


def whisper():
    letters = ["Ġ", *string.ascii_lowercase]
    folder = Path(tempfile.mkdtemp())
    (folder / "vocab.json").write_text(json.dumps({t: id for id, t in enumerate(letters)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    slow = transformers.WhisperTokenizer(folder / "vocab.json", folder / "merges.txt")
    prefix = [f"<|{name}|>" for name in WHISPER_PREFIX]
    slow.add_special_tokens({"additional_special_tokens": prefix})
    slow.save_pretrained(folder)
    tokenizer = transformers.WhisperTokenizerFast.from_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids(prefix)
    start, en, zh, de, translate, transcribe, _, no_timestamps = ids
    end = tokenizer.eos_token_id
    tokens = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        num_mel_bins=20,
        d_model=16,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=24,
        decoder_ffn_dim=24,
        max_source_positions=50,
        max_target_positions=24,
        init_std=0.3,
        decoder_start_token_id=start,
        begin_suppress_tokens=None,
        **tokens,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=start,
        is_multilingual=True,
        lang_to_id={"<|en|>": en, "<|zh|>": zh, "<|de|>": de},
        task_to_id={"transcribe": transcribe, "translate": translate},
        no_timestamps_token_id=no_timestamps,
        suppress_tokens=[start, translate, transcribe, letters.index("q")],
        begin_suppress_tokens=[end],
        max_length=24,
        **tokens,
    )
    features = transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=1)
    return model, transformers.WhisperProcessor(features, tokenizer), "automatic-speech-recognition"


def wav2vec2_config(**settings):
    return transformers.Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=24,
        conv_dim=(8, 8, 8),
        conv_kernel=(10, 8, 8),
        conv_stride=(5, 8, 8),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        initializer_range=0.3,
        ctc_loss_reduction="mean",
        classifier_proj_size=8,
        **settings,
    )


def wav2vec2(is_masked=False):
    tokens = ["|", *string.ascii_uppercase, "'", "<unk>", "<pad>"]
    folder = Path(tempfile.mkdtemp())
    (folder / "vocab.json").write_text(json.dumps({t: id for id, t in enumerate(tokens)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(
        folder / "vocab.json", bos_token=None, eos_token=None
    )
    config = wav2vec2_config(
        vocab_size=len(tokens),
        pad_token_id=tokenizer.pad_token_id,
        feat_extract_norm="layer" if is_masked else "group",
    )
    features = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=is_masked)
    processor = transformers.Wav2Vec2Processor(features, tokenizer)
    return transformers.Wav2Vec2ForCTC(config), processor, "automatic-speech-recognition"


def clip_classifier():
    config = wav2vec2_config(id2label={0: "low", 1: "high"})
    model = transformers.Wav2Vec2ForSequenceClassification(config)
    return model, transformers.Wav2Vec2FeatureExtractor(), "audio-classification"


MODELS = {
    "t5": t5,
    "t5-whole": t5,
    "bart": bart,
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "wav2vec2-masked": lambda: wav2vec2(is_masked=True),
    "clip-classifier": clip_classifier,
}


def build(name):
    """The model in PyTorch, what prepares its data, and Optimum's name for its task."""
    torch.manual_seed(0)
    model, processor, task = MODELS[name]()
    return model.eval() if name == "bart" else unlike_fresh(model), processor, task


def strip_notes(path):
    """The exporter's notes are most of the file, and name paths of this machine."""
    model = onnx.load(path)
    graphs = [model.graph]
    for graph in graphs:
        del graph.value_info[:]
        for node in graph.node:
            node.ClearField("doc_string")
            graphs += [field.g for field in node.attribute if field.HasField("g")]
    onnx.save(model, path)


def export_with_mask(model, folder):
    model.config.save_pretrained(folder)
    names = ["input_values", "attention_mask"]
    torch.onnx.export(
        model,
        (torch.randn(2, 4000), torch.ones(2, 4000).long()),
        folder / "model.onnx",
        input_names=names,
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "samples"} for name in names},
        dynamo=False,
    )


def export(name, folder):
    model, processor, task = build(name)
    options = {}
    if name == "t5-whole":
        options = {"monolith": True}
    elif model.config.is_encoder_decoder:
        task += "-with-past"
    if name == "whisper":
        options = {"feature_size": 20, "nb_max_frames": 100}
    shutil.rmtree(folder, ignore_errors=True)
    if name == "wav2vec2-masked":
        export_with_mask(model, folder)
    else:
        onnx_export_from_model(model, folder, task=task, do_validation=False, **options)
    processor.save_pretrained(folder)
    for path in folder.glob("*.onnx"):
        strip_notes(path)


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        export(name, HERE / name)
