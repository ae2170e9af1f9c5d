"""scikit-learn's exports, against ONNX Runtime."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import whaam
from helpers import assert_agrees_with_onnxruntime, normal, result, rows, run_in_onnxruntime
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn import (
    calibration,
    cluster,
    discriminant_analysis,
    ensemble,
    feature_extraction,
    impute,
    linear_model,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.pipeline import make_pipeline

pytestmark = pytest.mark.filterwarnings("ignore")

X = normal(60, 4)
SCORES = X[:, :3] + normal(60, 3) / 2
TARGETS = {
    "two classes": (SCORES[:, 0] > 0).astype(np.int64),
    "named classes": np.array(["cat", "dog", "eel"])[SCORES.argmax(1)],
}
CLASSIFIERS = [
    linear_model.LogisticRegression(),
    make_pipeline(preprocessing.StandardScaler(), linear_model.SGDClassifier(random_state=0)),
    svm.SVC(),
    svm.SVC(kernel="poly", probability=True),
    tree.DecisionTreeClassifier(max_depth=4),
    ensemble.RandomForestClassifier(5, max_depth=3, random_state=0),
    ensemble.GradientBoostingClassifier(n_estimators=5),
    naive_bayes.GaussianNB(),
    neighbors.KNeighborsClassifier(),
    neural_network.MLPClassifier(8, max_iter=5, random_state=0),
]
OTHERS = [
    linear_model.Ridge(),
    svm.SVR(kernel="sigmoid"),
    svm.OneClassSVM(),
    ensemble.ExtraTreesRegressor(5, random_state=0),
    ensemble.GradientBoostingRegressor(n_estimators=5),
    cluster.KMeans(3, random_state=0),
    impute.SimpleImputer(),
    preprocessing.Normalizer("max"),
    preprocessing.Binarizer(),
    preprocessing.KBinsDiscretizer(encode="onehot-dense"),
]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("estimator", CLASSIFIERS, ids=str)
def test_classifiers(estimator, target):
    model = to_onnx(estimator.fit(X, TARGETS[target]), X)
    assert_agrees_with_onnxruntime(model, {"X": normal(20, 4)}, {"X": normal(1, 4)})


@pytest.mark.parametrize("estimator", OTHERS, ids=str)
def test_regressors_and_transformers(estimator):
    x = normal(20, 4)
    if isinstance(estimator, impute.SimpleImputer):
        x[x > 1] = np.nan
    assert_agrees_with_onnxruntime(to_onnx(estimator.fit(X, SCORES[:, 0]), X), {"X": x})


def test_categories_and_dicts():
    words = np.array([["a", "x"], ["b", "y"], ["c", "x"]], object)
    for encoder in (preprocessing.OneHotEncoder(), preprocessing.OrdinalEncoder()):
        model = to_onnx(encoder.fit(words), initial_types=[("X", StringTensorType([None, 2]))])
        assert_agrees_with_onnxruntime(model, {"X": words[::-1]})
    vectorizer = feature_extraction.DictVectorizer().fit([{"a": 1, "b": 2, "c": 3}])
    declared = DictionaryType(StringTensorType([1]), FloatTensorType([1]))
    model = to_onnx(vectorizer, initial_types=[("X", declared)])
    assert_agrees_with_onnxruntime(model, {"X": {"c": 0.5, "a": 2.0}})


def test_a_linear_model_has_its_coefficients_as_gradient():
    estimator = linear_model.Ridge().fit(X, SCORES[:, 0])
    model = whaam.grad(to_onnx(estimator, X), of="variable", wrt=["X"])
    np.testing.assert_allclose(
        whaam.Session(model).run({"X": X})["grad/X"][7], estimator.coef_, 1e-5
    )


def test_the_command_writes_labels_and_probabilities(tmp_path):
    estimator = linear_model.LogisticRegression().fit(X, TARGETS["named classes"])
    onnx.save(to_onnx(estimator, X), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", X=X)
    command = [sys.executable, "-m", "whaam", "run", "m.onnx", "--data", "x.npz", "--out", "y.npz"]
    subprocess.run(command, cwd=tmp_path, check=True)
    with np.load(tmp_path / "y.npz") as found:
        assert (found["output_label"] == estimator.predict(X)).all()
        np.testing.assert_allclose(
            found["output_probability_dog"], estimator.predict_proba(X)[:, 1], 1e-4
        )


@pytest.mark.parametrize("count", [1, 60])
def test_labels_that_come_as_one_row_go_to_their_examples(tmp_path, count):
    estimator = discriminant_analysis.QuadraticDiscriminantAnalysis()
    expected = estimator.fit(X, TARGETS["named classes"]).predict(X[:count]).tolist()
    onnx.save(to_onnx(estimator, X), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", X=X[:count])
    predicted = whaam.predict(tmp_path / "m.onnx", tmp_path / "x.npz")
    assert [row["output_label"] for row in predicted] == expected
    written = rows("run", tmp_path / "m.onnx", "--data", tmp_path / "x.npz")
    assert [row["output_label"] for row in written] == expected


WITH_PROBABILITIES = [
    linear_model.LogisticRegression(),
    linear_model.SGDClassifier("log_loss", alpha=0.1, random_state=0),
    linear_model.SGDClassifier("modified_huber", alpha=1, random_state=0),
    naive_bayes.GaussianNB(),
    neighbors.KNeighborsClassifier(),
    neural_network.MLPClassifier(8, max_iter=20, random_state=0),
    multiclass.OneVsRestClassifier(linear_model.LogisticRegression()),
    calibration.CalibratedClassifierCV(cv=2),
    ensemble.RandomForestClassifier(5, max_depth=3, random_state=0),
    ensemble.GradientBoostingClassifier(n_estimators=5),
    ensemble.AdaBoostClassifier(n_estimators=3),
    ensemble.BaggingClassifier(n_estimators=3, random_state=0),
    ensemble.VotingClassifier(
        [("a", linear_model.LogisticRegression()), ("b", naive_bayes.GaussianNB())],
        voting="soft",
        flatten_transform=False,
    ),
]
NAMED_TARGETS = {
    "two numbers": np.array([3, 7])[TARGETS["two classes"]],
    "three numbers": SCORES.argmax(1) + 1,
    "names": TARGETS["named classes"],
}


@pytest.mark.parametrize("target", NAMED_TARGETS)
@pytest.mark.parametrize("estimator", WITH_PROBABILITIES, ids=str)
def test_class_names_and_probabilities_are_those_of_the_estimator(estimator, target):
    probabilities = estimator.fit(X, NAMED_TARGETS[target]).predict_proba(X)
    data = {"X": X, "labels": estimator.predict(X)}
    for zipmap in (True, False):
        model = to_onnx(estimator, X, options={"zipmap": zipmap})
        assert whaam.load(model).classes == [str(name) for name in estimator.classes_]
        loss = whaam.evaluate(model, data)["loss"]
        assert loss == pytest.approx(-np.log(probabilities.max(1)).mean(), rel=1e-3)
    found = [row[f"probability_{estimator.classes_[1]}"] for row in whaam.predict(model, data)]
    np.testing.assert_allclose(found, probabilities[:, 1], atol=1e-4)


@pytest.mark.parametrize("target", ["two numbers", "names"])
@pytest.mark.parametrize("estimator", [linear_model.SGDClassifier(random_state=0), svm.SVC()])
def test_a_decision_function_gives_logits_whatever_its_name(estimator, target):
    model = to_onnx(estimator.fit(X, NAMED_TARGETS[target]), X, options={"zipmap": False})
    logits = run_in_onnxruntime(model, {"X": X})["probabilities"].astype(np.float64)
    labels = estimator.classes_[logits.argmax(1)]
    expected = np.mean(np.logaddexp.reduce(logits, 1) - logits.max(1))
    loss = whaam.evaluate(model, {"X": X, "labels": labels})["loss"]
    assert loss == pytest.approx(expected, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize(
    ("estimator", "width"),
    [(linear_model.LogisticRegression(), 4), (neural_network.MLPClassifier(8, max_iter=5), 8)],
    ids=["linear", "network"],
)
def test_gradients_reach_a_classifier_and_a_head_replaces_it(estimator, width, zipmap, tmp_path):
    model = to_onnx(estimator.fit(X, TARGETS["named classes"]), X, options={"zipmap": zipmap})
    onnx.save(model, tmp_path / "model.onnx")
    described = result("inspect", tmp_path / "model.onnx")
    assert described["trainable_count"] > 0
    assert described["unreached"] == described["gradient_stops"] == []
    headed = whaam.load(model).with_head("auto")
    assert headed.classes is None
    assert run_in_onnxruntime(headed.to_bytes(), {"X": X})["embedding"].shape == (60, width)
