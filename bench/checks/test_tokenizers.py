"""Published tokenizers against Transformers: the tokens, their truncation and their padding."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
import whaam
from huggingface_hub import snapshot_download

from tests.fed_tokens import echo, training_example

FILES = ["tokenizer.json", "tokenizer_config.json", "config.json", "special_tokens_map.json"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-cased"
ROBERTA = "FacebookAI/roberta-base"
TEXTS = [
    " A space comes first, and last. ",
    "Zürich, 東京 and 1234567\n",
    "<mask> [MASK] </s> <|im_end|> are tokens",
    "Short",
    "Many words are cut off. " * 20 + "The end",
    "A text of some hundred kilobytes, 1234567. " * 4000 + "The end",
]
NEW_TOKEN = {"content": "Zürich", "special": False, "normalized": False}
# A repository, and changes to its tokenizer_config.json.
CASES = [
    ("Xenova/all-MiniLM-L6-v2", {}),
    ("sentence-transformers/all-mpnet-base-v2", {}),
    ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", {}),
    ("facebook/bart-large-mnli", {}),
    ("FacebookAI/xlm-roberta-base", {}),
    ("google-t5/t5-small", {}),
    ("distilbert/distilgpt2", {"pad_token": "<|endoftext|>", "add_bos_token": True}),
    (SMOLLM, {}),
    (SMOLLM, {"padding_side": "left", "truncation_side": "left"}),
    (SMOLLM, {"split_special_tokens": True}),
    (BERT, {}),
    (BERT, {"do_lower_case": True, "strip_accents": False, "tokenize_chinese_chars": False}),
    (BERT, {"truncation_side": "left", "additional_special_tokens": ["or"]}),
    (BERT, {"added_tokens_decoder": {"28996": NEW_TOKEN}}),
    (ROBERTA, {}),
    (ROBERTA, {"add_prefix_space": True}),
]


def download(repository, folder, changes):
    snapshot = Path(snapshot_download(repository, allow_patterns=FILES))
    for name in FILES:
        if (snapshot / name).exists():
            shutil.copyfile(snapshot / name, folder / name)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text(encoding="utf-8")) | changes))
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.filterwarnings("ignore:the data")
@pytest.mark.parametrize(("repository", "changes"), CASES)
def test_texts_and_pairs_get_the_tokens_of_transformers(repository, changes, tmp_path):
    tokenizer = download(repository, tmp_path, changes)
    for columns in ({"text": TEXTS}, {"text": TEXTS, "text_pair": TEXTS[::-1]}):
        expected = tokenizer(**columns, padding=True, truncation=True, max_length=41)
        rows = whaam.predict(echo(), columns, tokenizer=tmp_path, max_length=41)
        np.testing.assert_array_equal([row["ids"] for row in rows], expected["input_ids"])
        np.testing.assert_array_equal([row["mask"] for row in rows], expected["attention_mask"])


def test_a_chat_gets_the_tokens_of_transformers(tmp_path):
    tokenizer = download(SMOLLM, tmp_path, {})
    roles = ["user", "assistant"] * 2
    messages = [{"role": role, "content": text} for role, text in zip(roles, TEXTS, strict=False)]
    example = training_example({"messages": messages}, tmp_path, len(tokenizer))
    assert example.ids == tokenizer.apply_chat_template(messages)["input_ids"]
    answers = [f"{text}<|im_end|>\n" for text in (TEXTS[1], TEXTS[3])]
    assert tokenizer.batch_decode(example.learnt_runs()) == answers
