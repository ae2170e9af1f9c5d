"""The task seq2seq, and generation with an encoder-decoder. The right values are Transformers'."""

import json
import shutil
import warnings

import numpy as np
import onnx
import pytest
import whaam
from helpers import call, result, rows, run_in_onnxruntime, write_table
from sequence_data import MODELS, SOURCES, TARGETS

RESULTS = json.loads((MODELS / "results.json").read_text())
PAIRS = {"source": SOURCES, "target": TARGETS}
DECODERS = ["decoder_model.onnx", "decoder_with_past_model.onnx", "decoder_model_merged.onnx"]
SOURCE = {"input_ids": np.array([[5, 9, 14, 1]]), "attention_mask": np.ones((1, 4), np.int64)}
ANSWER = np.array([[0, 7, 12]])
ONE_SGD_STEP = {"optimizer": "sgd", "lr": 0.5, "epochs": 1, "schedule": "constant", "warmup": 0}


def copy_of(name, folder, without=()):
    return shutil.copytree(MODELS / name, folder / name, ignore=lambda *_: without)


def logits_in_onnxruntime(folder, decoder):
    """Those after each of three tokens, with the decoder's own way of getting there."""
    [states] = run_in_onnxruntime(folder / "encoder_model.onnx", SOURCE).values()
    known = {"encoder_hidden_states": states, "encoder_attention_mask": SOURCE["attention_mask"]}

    def run(file, **given):
        feed = {}
        for port in onnx.load(folder / file).graph.input:
            shape = [axis.dim_value or 1 for axis in port.type.tensor_type.shape.dim]
            feed[port.name] = (known | given).get(port.name, np.zeros(shape, np.float32))
        return run_in_onnxruntime(folder / file, feed)

    if decoder == "decoder_model.onnx":
        return run(decoder, input_ids=ANSWER)["logits"][0]
    first = decoder if "merged" in decoder else "decoder_model.onnx"
    outputs = run(first, input_ids=ANSWER[:, :1], use_cache_branch=np.array([False]))
    logits = [outputs["logits"]]
    for position in (1, 2):
        for name, value in outputs.items():
            if position == 1 or ".decoder." in name:
                known[name.replace("present", "past_key_values")] = value
        token = ANSWER[:, position : position + 1]
        outputs = run(decoder, input_ids=token, use_cache_branch=np.array([True]))
        logits.append(outputs["logits"])
    return np.concatenate(logits, axis=1)[0]


def logits_in_whaam(runner):
    return runner.run(SOURCE | {"decoder_input_ids": ANSWER})["logits"][0]


@pytest.mark.parametrize("name", ["t5", "t5-whole", "bart"])
def test_the_loss_the_tokens_and_chrf_are_those_of_transformers(name):
    expected = RESULTS[name.removesuffix("-whole")]
    scores = whaam.evaluate(MODELS / name, PAIRS)
    assert scores["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert scores["chrf"] == pytest.approx(expected["chrf"])
    assert scores["exact_match"] == 0

    with warnings.catch_warnings():
        # There is a warning if no KV cache can be kept.
        warnings.simplefilter("error")
        replies = whaam.Generator(MODELS / name).generate(SOURCES, max_tokens=30)
    assert [reply.tokens for reply in replies] == [tokens[:30] for tokens in expected["tokens"]]


@pytest.mark.parametrize("without", [[], DECODERS[:2]], ids=["all", "merged"])
def test_a_step_trains_both_files_with_one_table_as_pytorch_does(without, tmp_path):
    folder = copy_of("t5", tmp_path, without)
    whaam.train(folder, PAIRS, out=tmp_path / "tuned", **ONE_SGD_STEP)
    assert sorted(path.name for path in (tmp_path / "tuned").iterdir()) == sorted(
        path.name for path in folder.iterdir()
    )
    loss = whaam.evaluate(tmp_path / "tuned", PAIRS)["loss"]
    assert loss == pytest.approx(RESULTS["t5"]["loss_after_step"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "lora", "without"),
    [("t5", None, []), ("t5", 2, DECODERS[:2]), ("bart", None, []), ("bart", None, DECODERS[:2])],
)
def test_every_file_gets_the_trained_weights(name, lora, without, tmp_path):
    """The norms of the fresh BART are stored once in each file, and train apart."""
    folder = copy_of(name, tmp_path, without)
    options = {"lora": whaam.LoRA(rank=lora)} if lora else {}
    trainer = whaam.Trainer(
        folder, loss=whaam.CrossEntropy("logits"), optimizer=whaam.Adam(lr=0.05), **options
    )
    before = logits_in_whaam(trainer)
    for _ in range(2):
        trainer.step(SOURCE | {"decoder_input_ids": ANSWER, "labels": ANSWER + 1})
    trainer.export(tmp_path / "tuned")

    expected = logits_in_whaam(trainer)
    assert np.abs(expected - before).max() > 0.1
    np.testing.assert_allclose(
        logits_in_whaam(whaam.Session(tmp_path / "tuned")), expected, atol=1e-4
    )
    for decoder in set(DECODERS) - set(without):
        found = logits_in_onnxruntime(tmp_path / "tuned", decoder)
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=decoder)


def test_the_command_teaches_texts_that_one_file_then_writes(tmp_path):
    """The folder is laid out as Transformers.js has it, with a variant that cannot be trained."""
    folder = copy_of("bart", tmp_path)
    (folder / "onnx").mkdir()
    for file in folder.glob("*.onnx"):
        file.rename(folder / "onnx" / file.name)
    shutil.copy(folder / "onnx/encoder_model.onnx", folder / "onnx/encoder_model_q4.onnx")
    table = write_table(tmp_path / "pairs.csv", ["from", "to"], SOURCES, TARGETS)

    tuned = tmp_path / "tuned"
    options = ["--epochs", 80, "--lr", 0.02, "--report", tmp_path / "report.html", "--json"]
    done = call("train", folder, "--data", table, "--label", "to", "--out", tuned, *options)
    assert "The task is seq2seq" in done.stderr
    assert "encoder_model_q4.onnx" in done.stderr
    scores = json.loads(done.stdout)
    assert (scores["exact_match"], scores["chrf"]) == (1, pytest.approx(100))
    page = (tmp_path / "report.html").read_text()
    assert "7 eight 90" in page
    assert RESULTS["bart"]["texts"][0] in page

    whole = tmp_path / "alone" / "whole.onnx"
    whole.parent.mkdir()
    whaam.load(tuned).save(whole)
    assert [row["text"] for row in rows("run", whole, "--data", table)] == TARGETS
    assert call("generate", whole, "--prompt", SOURCES[1]).stdout == "three times\n"
    replies = result("generate", tuned, "--data", table)["replies"]
    assert [reply["text"] for reply in replies] == TARGETS
    assert np.shape(result("run", tuned, "--data", table)["logits"]) == (5, 1, 41)


def test_a_model_whose_files_cannot_take_its_new_nodes_is_written_whole(tmp_path):
    model = whaam.load(MODELS / "t5").with_head("auto", classes=2)
    trainer = whaam.Trainer(model, loss=whaam.CrossEntropy("logits"), optimizer=whaam.SGD(lr=0.1))
    with pytest.warns(UserWarning, match="written whole"):
        trainer.export(tmp_path / "tuned")
    assert [path.name for path in (tmp_path / "tuned").glob("*.onnx")] == ["model.onnx"]
    assert whaam.load(tmp_path / "tuned").outputs[0].shape[-1] == 2


def test_errors_point_at_the_cure(tmp_path):
    with pytest.raises(whaam.Error, match="--columns and --label"):
        whaam.evaluate(MODELS / "t5", {"en": SOURCES, "de": TARGETS})
    with pytest.raises(whaam.Error, match=r"record 2, column 'target': the cell is empty"):
        whaam.evaluate(MODELS / "t5", {"source": ["a", "b"], "target": ["c", " "]})
    with pytest.warns(UserWarning, match="1 of 2 targets have characters that the tokenizer lacks"):
        whaam.evaluate(MODELS / "t5", {"source": ["a", "b"], "target": ["c", "Ж"]})
    with pytest.raises(whaam.Error, match="not messages"):
        whaam.Generator(MODELS / "t5").generate([{"role": "user", "content": "a"}])

    folder = copy_of("bart", tmp_path, ["generation_config.json"])
    (folder / "config.json").write_text('{"model_type": "m2m_100", "decoder_start_token_id": 1}')
    with pytest.raises(whaam.Error, match="forced_bos_token_id"):
        whaam.evaluate(folder, PAIRS)
