"""Finds out which tokens whaam feeds a model, and which of them it teaches."""

import json
from dataclasses import dataclass

import numpy as np
import onnx.parser
import whaam

SPECIAL_TOKENS = ["<s>", "</s>", "<pad>", "<|start|>", "<|end|>", "<think>", "</think>"]
TOKENS = [*SPECIAL_TOKENS, "\n", "é", *map(chr, range(32, 127))]


def save_tokenizer(folder, description=None, **config):
    """A tokenizer with one token for each character. ``description`` adds to tokenizer.json."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": index, "content": token, "special": True, **flags}
        for index, token in enumerate(SPECIAL_TOKENS)
    ]
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    whole = {"added_tokens": added, "model": {"type": "BPE", "vocab": vocabulary, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(whole | (description or {})))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def spell(ids):
    return "".join(TOKENS[int(token)] for token in ids)


def parse(graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> g {graph}')
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


def echo(is_language_model=False):
    """A model whose outputs are its tokens and its mask, with an axis for logits if need be."""
    shape = "n, t, 1" if is_language_model else "n, t"
    operation = "Unsqueeze(tokens, axis)" if is_language_model else "Identity(tokens)"
    return parse(
        f"""(int64[n, t] input_ids, int64[n, t] attention_mask)
            => (float[{shape}] ids, float[n, t] mask) {{
            axis = Constant<value = int64[1] {{2}}>()
            tokens = Cast<to = 1>(input_ids)
            ids = {operation}
            mask = Cast<to = 1>(attention_mask)
        }}"""
    )


@dataclass
class Example:
    ids: list
    is_learnt: list

    def learnt_runs(self):
        """The ids of each stretch of learnt tokens."""
        runs = []
        for position, token in enumerate(self.ids):
            if self.is_learnt[position] and not self.is_learnt[position - 1]:
                runs.append([])
            if self.is_learnt[position]:
                runs[-1].append(token)
        return runs


def training_example(data, tokenizer, vocabulary_size=128, **options):
    """What a language model is trained on for ``data``: a record, or a table with one row.

    It is read from the weights after one step from zero. The gradient of ``seen`` is each
    position's token plus 1, times that of ``unit``. ``taught`` has one before each label.
    """
    length = options.get("max_length", 512)
    model = parse(
        f"""(int64[n, t] input_ids) => (float[n, t, {vocabulary_size}] logits) {{
            zero = Constant<value = int64[1] {{0}}>()
            one = Constant<value = int64[1] {{1}}>()
            length = Shape<start = 1>(input_ids)
            seen_here = Slice(seen, zero, length)
            taught_here = Slice(taught, zero, length)
            shifted = Add(input_ids, one)
            tokens = Cast<to = 1>(shifted)
            marks = Mul(tokens, seen_here)
            totals = ReduceSum(marks, one)
            column = Unsqueeze(totals, one)
            shift = Add(column, unit)
            scale = Add(shift, taught_here)
            logits = Mul(scale, direction)
        }}""",
        seen=np.zeros(length, np.float32),
        unit=np.zeros(1, np.float32),
        taught=np.zeros((length, 1), np.float32),
        # The last token is in no text, so every label pushes these weights the same way.
        direction=np.float32(np.arange(vocabulary_size) == vocabulary_size - 1),
    )
    trainer = whaam.Trainer(
        model,
        loss=whaam.NextToken("logits"),
        optimizer=whaam.SGD(),
        freeze="direction",
        threads=1,
    )
    source = [data] if isinstance(data, dict) else data
    trainer.fit(whaam.Data(source, tokenizer=tokenizer, **options), epochs=1)
    weights = trainer.weights()
    ids = np.rint(weights["seen"] / weights["unit"]).astype(int) - 1
    ids = ids[ids >= 0].tolist()
    is_learnt = [False, *(weights["taught"][:, 0] != 0).tolist()]
    return Example(ids, is_learnt[: len(ids)])
