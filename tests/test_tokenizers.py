"""What the files beside tokenizer.json change. bench/checks has real tokenizers."""

import json
import subprocess
import sys

import onnx
import pytest
import whaam
from fed_tokens import TOKENS, echo, parse, save_tokenizer, spell, training_example
from helpers import call

PAD = TOKENS.index("<pad>")
START = TOKENS.index("<s>")
STARTED = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
}


def padding(**fields):
    usual = {"strategy": "BatchLongest", "direction": "Right", "pad_type_id": 0}
    return {"padding": usual | {"pad_id": START, "pad_token": "<s>"} | fields}


def fed_ids(folder, *texts, **options):
    rows = whaam.predict(echo(), {"text": list(texts)}, tokenizer=folder, **options)
    return [row["ids"].tolist() for row in rows]


def fed(folder, *texts, **options):
    return [spell(ids) for ids in fed_ids(folder, *texts, **options)]


@pytest.mark.parametrize(
    ("description", "config", "model_config", "expected"),
    [
        (padding(), {"pad_token": "_"}, {"pad_token_id": PAD}, "a_"),
        (padding(), {}, {"pad_token_id": PAD}, "a<s>"),
        ({}, {}, {"pad_token_id": START, "eos_token_id": 1}, "a<s>"),
        ({}, {}, {"model_type": "bart", "eos_token_id": 1}, "a<pad>"),
        ({}, {"eos_token": "</s>"}, {"pad_token_id": -1}, "a<pad>"),
        ({}, {"pad_token": "_", "padding_side": "left"}, {}, "_a"),
        (padding(direction="Left"), {}, {}, "<s>a"),
        ({}, {"tokenizer_class": "GemmaTokenizer"}, {}, "<pad>a"),
        ({}, {"tokenizer_class": "GemmaTokenizer", "padding_side": "right"}, {}, "a<pad>"),
    ],
)
def test_padding_comes_from_the_files(tmp_path, description, config, model_config, expected):
    save_tokenizer(tmp_path, description, **config)
    (tmp_path / "config.json").write_text(json.dumps(model_config))
    assert fed(tmp_path, "a", "bc") == [expected, "bc"]


def test_the_mask_is_padded_on_the_same_side(tmp_path):
    save_tokenizer(tmp_path, padding_side="left")
    rows = whaam.predict(echo(), {"text": ["a", "bcd"]}, tokenizer=tmp_path)
    assert [row["mask"].tolist() for row in rows] == [[0, 0, 1], [1, 1, 1]]


def test_padding_that_no_file_names_and_no_mask_hides_gets_a_warning(tmp_path):
    model = parse("(int64[n, t] input_ids) => (float[n, t] y) { y = Cast<to = 1>(input_ids) }")
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "data.csv").write_text("text\na\nbc\n")
    arguments = ["--data", tmp_path / "data.csv", "--tokenizer", save_tokenizer(tmp_path)]
    assert 'padded with "<pad>"' in call("run", tmp_path / "model.onnx", *arguments).stderr


def test_an_end_token_that_no_file_names_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match='names no eos_token, so texts end with "</s>"'):
        assert spell(training_example({"text": "ab"}, save_tokenizer(tmp_path)).ids) == "ab</s>"


@pytest.mark.filterwarnings("ignore:the data")
@pytest.mark.parametrize(
    ("config", "text", "document"),
    [
        ({"model_max_length": 4}, "<s>abc", "<s>abc"),
        ({"max_len": 4, "truncation_side": "left"}, "<s>xyz", "<s>yz</s>"),
    ],
)
@pytest.mark.parametrize("middle", [1, 100_000])
def test_truncation_comes_from_the_files(tmp_path, config, text, document, middle):
    save_tokenizer(tmp_path, {"post_processor": STARTED}, eos_token="</s>", **config)
    long = "abc" + "é" * middle + "xyz"
    assert fed(tmp_path, long) == [text]
    assert spell(training_example({"text": long}, tmp_path).ids) == document


@pytest.mark.parametrize(
    ("key", "message"), [("padding_side", 'expected "left"'), ("model_max_length", "is no number")]
)
def test_a_setting_that_makes_no_sense_is_named(tmp_path, key, message):
    with pytest.raises(whaam.Error, match=f"{key}.*{message}"):
        fed(save_tokenizer(tmp_path, **{key: "both"}), "a")


def test_texts_keep_their_spaces(tmp_path):
    data = save_tokenizer(tmp_path) / "data.csv"
    data.write_text("text,text_pair\n a , b\n")
    [row] = whaam.predict(echo(), data, tokenizer=tmp_path)
    assert spell(row["ids"]) == " a  b"


def test_an_export_of_the_first_release_still_trims_and_pads_as_it_did(tmp_path):
    description = json.loads((save_tokenizer(tmp_path) / "tokenizer.json").read_text())
    recipe = {"tokenizer": description, "settings": {"eos_token_id": 1}, "max_length": 512}
    model = echo()
    onnx.helper.set_model_props(model, {"whaam.tokenizer": json.dumps(recipe)})
    rows = whaam.predict(model, {"text": [" a ", "bc"]})
    assert [spell(row["ids"]) for row in rows] == ["a</s>", "bc"]


@pytest.mark.parametrize(
    ("tokenizer_class", "expected"), [("BertTokenizer", "ab"), ("PreTrainedTokenizerFast", "Ab")]
)
def test_a_class_follows_its_option_for_letter_case(tmp_path, tokenizer_class, expected):
    flags = {"clean_text": True, "handle_chinese_chars": True, "lowercase": False}
    description = {"normalizer": {"type": "BertNormalizer", "strip_accents": None, **flags}}
    save_tokenizer(tmp_path, description, tokenizer_class=tokenizer_class, do_lower_case=True)
    assert fed(tmp_path, "Ab") == [expected]


def test_a_class_follows_its_option_for_a_first_space(tmp_path):
    model = {"type": "BPE", "vocab": {"a": 0, "Ġ": 1}, "merges": []}
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    description = {"model": model, "pre_tokenizer": step, "added_tokens": []}
    save_tokenizer(tmp_path, description, tokenizer_class="RobertaTokenizer", add_prefix_space=True)
    assert fed_ids(tmp_path, "a") == [[1, 0]]


@pytest.mark.parametrize(("legacy", "expected"), [(True, [1, 0, 2, 1, 0]), (False, [1, 0, 2, 0])])
def test_llama_has_a_space_after_a_special_token_only_if_legacy(tmp_path, legacy, expected):
    model = {"type": "BPE", "vocab": {"a": 0, "▁": 1, "</s>": 2}, "merges": []}
    normalizer = {"type": "Prepend", "prepend": "▁"}
    description = {"model": model, "normalizer": normalizer, "added_tokens": []}
    save_tokenizer(tmp_path, description, tokenizer_class="LlamaTokenizer", legacy=legacy)
    assert fed_ids(tmp_path, "a</s>a") == [expected]


def test_tokens_are_added_by_the_other_files(tmp_path):
    new = len(TOKENS)
    save_tokenizer(tmp_path, added_tokens_decoder={new: {"content": "<new>", "lstrip": True}})
    assert fed_ids(tmp_path, " <new>") == [[new]]
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<old>": new}))
    assert fed_ids(save_tokenizer(tmp_path), "<old>") == [[new]]


def test_special_tokens_in_a_text_may_be_cut_up(tmp_path):
    assert fed_ids(save_tokenizer(tmp_path), "<s>") == [[START]]
    save_tokenizer(tmp_path, split_special_tokens=True)
    assert fed_ids(tmp_path, "<s>") == [[TOKENS.index(letter) for letter in "<s>"]]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_a_huge_text_takes_little_memory(tmp_path):
    onnx.save(echo(), save_tokenizer(tmp_path) / "model.onnx")
    (tmp_path / "data.csv").write_text("text\n" + "word " * 2_000_000)
    program = """
import whaam
[row] = whaam.predict("model.onnx", "data.csv", tokenizer=".", threads=1)
print(len(row["ids"]), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    length, kilobytes = map(int, printed.split())
    assert length == 512
    assert kilobytes < 400_000
