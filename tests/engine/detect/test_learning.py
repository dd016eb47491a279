"""PCA and the SVM's scores against scikit-learn's own."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.svm import SVC

from glitchprober.engine.detect.pca import Pca
from glitchprober.engine.detect.svm import Svm, cross_validated_scores
from glitchprober.engine.settings import Settings


@pytest.mark.parametrize("seed", range(3))
def test_pca_in_pieces_is_pca(seed):
    rng = np.random.default_rng(seed)
    data = (rng.normal(size=(80, 300)) * np.geomspace(30, 0.1, 300) + 5).astype(np.float32)
    pieces = {"a": torch.tensor(data[:, :100]), "b": torch.tensor(data[:, 100:])}
    pca, expected = Pca.fit({k: v[:60] for k, v in pieces.items()}, 6), PCA(6, svd_solver="full")
    expected.fit(data[:60])
    projected = pca.add(pca.add(None, "a", pieces["a"][60:]), "b", pieces["b"][60:])
    np.testing.assert_allclose(abs(projected), abs(expected.transform(data[60:])), atol=0.02)
    np.testing.assert_allclose(pca.explained, expected.explained_variance_ratio_, atol=1e-4)


def test_pca_of_identical_rows_is_zero_and_not_nan():
    pca = Pca.fit({"a": torch.ones(5, 20)}, 8)
    assert not pca.add(None, "a", torch.rand(3, 20)).any()


@pytest.mark.parametrize(("degree", "constant"), [(3, 0.0), (2, 1.0)])
def test_scores_are_scikit_learns_decision_function(degree, constant):
    inputs = np.random.default_rng(0).normal(size=(1500, 10)).astype(np.float32)
    failed = inputs[:300, 0] + inputs[:300, 1] ** 2 > 2
    svm = Svm.fit(inputs[:300], failed, Settings(svm_degree=degree, svm_c=0.5), constant)
    expected = SVC(kernel="poly", degree=degree, C=0.5, coef0=constant, class_weight="balanced")
    expected.fit(inputs[:300], failed)
    scores = svm.score(torch.tensor(inputs))
    np.testing.assert_allclose(scores, expected.decision_function(inputs), atol=1e-3)


def test_cross_validation_does_not_see_the_labels_that_it_scores():
    rng = np.random.default_rng(0)
    inputs, failed = rng.normal(size=(400, 60)).astype(np.float32), rng.random(400) < 0.5
    scores = cross_validated_scores(inputs, failed, Settings(), 1.0)
    assert ((scores > 0) == failed).mean() < 0.6
