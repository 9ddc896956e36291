import pickle

import numpy as np
import pytest

pytest.importorskip("sklearn")
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

import calibrant as cb
from calibrant.sklearn import CalibratedClassifier, scorer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def task():
    X, y = make_classification(
        6000, n_informative=8, n_classes=5, weights=[0.6, 0.25, 0.1, 0.03], flip_y=0.02, random_state=0
    )
    y = np.array(list("abcde"))[y]
    return X[:3000], y[:3000], X[3000:], y[3000:]


NOT_MORE_DATA = {
    f"check_sample_weight_equivalence_on_{kind}_data": "a weight of 2 is not a second row, so the map is shrunk more"
    for kind in ("dense", "sparse")
}


@parametrize_with_checks([CalibratedClassifier()], expected_failed_checks=lambda _: NOT_MORE_DATA)
def test_the_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("base", [LogisticRegression(class_weight="balanced"), LinearSVC(class_weight="balanced")])
def test_it_undoes_balanced_weights_in_a_pipeline(task, base):
    X, y, later, labels = task
    model = pickle.loads(pickle.dumps(make_pipeline(StandardScaler(), CalibratedClassifier(base)).fit(X, y)))
    peer = log_loss(labels, CalibratedClassifierCV(base).fit(X, y).predict_proba(later))
    assert log_loss(labels, model.predict_proba(later)) < peer
    scores = cb.from_probabilities(model.predict_proba(later), labels, classes=model.classes_)
    assert cb.evaluate(scores, by="class").models["model"].classes.verdict != "miscalibrated"


def test_zeros_and_unseen_classes_need_a_floor(task):
    X, y, later, labels = task
    forest = FrozenEstimator(RandomForestClassifier(10, random_state=0).fit(X[y != "e"], y[y != "e"]))
    with pytest.raises(cb.CalibrantError, match="never saw the class 'e'"):
        CalibratedClassifier(forest).fit(later, labels)
    with pytest.raises(cb.CalibrantError, match=r"probability 0.*floor"):
        CalibratedClassifier(forest).fit(later[labels != "e"], labels[labels != "e"])
    model = CalibratedClassifier(forest, floor=1e-5, classes=["f"]).fit(later, labels)
    assert list(model.classes_) == list("abcdef") and model.map_.floored >= (labels == "e").sum()
    assert model.predict_proba(X).min() >= 1e-5 * (1 - 1e-9)


def test_a_class_of_one_row_is_left_out_of_the_map_with_a_warning(task):
    X, y = task[0][:500], np.append(task[1][:499], "z")
    with pytest.warns(UserWarning, match=r"1 row\(s\) are left out"):
        assert CalibratedClassifier().fit(X, y, groups=np.arange(500) // 5).predict_proba(X).shape == (500, 6)


def test_scorers_match_scikit_learns_own_and_drive_a_search(task):
    X, y, later, labels = task
    model = LogisticRegression().fit(X, y)
    rows = model.predict_proba(later)
    assert scorer()(model, later, labels) == pytest.approx(-log_loss(labels, rows))
    assert scorer("quadratic")(model, later, labels) == pytest.approx(-brier_score_loss(labels, rows) / 2)
    raw = scorer("linear", calibrated=False)(model, later, labels)
    assert raw == pytest.approx(rows[labels[:, None] == model.classes_].mean())
    with pytest.raises(cb.CalibrantError, match=r"rewards overconfidence.*calibrated=True"):
        scorer("linear")
    for scoring in (scorer(), pickle.loads(pickle.dumps(scorer("shifted-loglog", calibrated=True)))):
        search = GridSearchCV(LogisticRegression(), {"C": [1e-5, 1.0]}, scoring=scoring, cv=3, error_score="raise")
        assert search.fit(X, y).best_params_ == {"C": 1.0}


def test_a_few_rows_are_enough_to_temper_a_classifier_that_knows_nothing(rng):
    X, later, y = *rng.normal(size=(2, 48, 30)), np.arange(48) % 2
    made = CalibratedClassifier(GaussianNB()).fit(X, y)
    assert log_loss(y, made.predict_proba(later)) < 0.8 < log_loss(y, made.estimator_.predict_proba(later))


def test_the_scorer_takes_a_searchs_weights_and_logs_that_do_not_underflow(rng):
    from sklearn.metrics import log_loss
    from sklearn.model_selection import GridSearchCV
    from sklearn.naive_bayes import GaussianNB

    X, y, weights = rng.normal(size=(90, 2)), np.arange(90) % 3, rng.random(90)
    search = GridSearchCV(GaussianNB(), {}, scoring={"ours": scorer(), "theirs": "neg_log_loss"}, refit="ours")
    search.fit(X, y, sample_weight=weights)
    assert search.cv_results_["mean_test_ours"] == pytest.approx(search.cv_results_["mean_test_theirs"])
    weighted = log_loss(y, search.predict_proba(X), sample_weight=weights)
    assert scorer()(search, X, y, sample_weight=weights) == pytest.approx(-weighted)
    far = GaussianNB().fit(X + 99 * y[:, None], y)
    assert scorer()(far, X, y) == pytest.approx(far.predict_log_proba(X)[np.arange(90), y].mean())


def test_scores_for_pairs_of_classes_are_refused(rng):
    from sklearn.svm import SVC

    with pytest.raises(cb.CalibrantError, match="ovr"):
        CalibratedClassifier(SVC(decision_function_shape="ovo")).fit(rng.normal(size=(60, 2)), np.arange(60) % 3)
