"""A trainer says how it reads a data set, as the command does."""

import pytest
import whaam
from helpers import linear, normal


def table(labels):
    columns = dict(zip("abcd", normal(4, len(labels)).tolist(), strict=True))
    return whaam.Data(columns | {"label": labels})


def new_trainer():
    return whaam.Trainer(linear(), loss=whaam.CrossEntropy("y"), optimizer=whaam.SGD())


def test_fit_says_once_how_it_numbers_classes_and_orders_columns(caplog):
    caplog.set_level("INFO", "whaam")
    data = table(["low", "medium", "high"])
    new_trainer().fit(data, validation=data)
    assert caplog.text.count('in sorted order: ["high", "low", "medium"]') == 1
    assert "Feeding" in caplog.text


def test_every_way_of_evaluating_gives_the_warnings_of_its_data(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("a,,b,c,d,label\n1,9,2,3,4,0\n")
    trainer = new_trainer()
    with pytest.warns(match="a column without a name is left out"):
        trainer.evaluate(path)
    with pytest.warns(match="a column without a name is left out"):
        trainer.fit([{"x": normal(2, 4), "labels": [0, 1]}], validation=path)
