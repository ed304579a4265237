"""Requests that no honest hub makes of a private GLM, and what a site answers to them."""

from dataclasses import replace

import numpy as np
import pytest

from fedsim.clients.private_glm import PrivateGram
from fedsim.clients.private_scaling import NumberHistograms
from fedsim.models.glm.sums import SLOPES
from fedsim.privacy import discrete
from fedsim.sites.disclosure import what_leaves
from fedsim.sites.site.answers import open_site
from fedsim.store.records import from_bytes, to_bytes

GLM = (
    "model=glm",
    "model.formula=cr(age, df=3) + pain + smoker",
    "privacy.trust=secagg",
    "folds=1",
    "rounds=1",
    "explain=none",
    "alone=false",
    "table_one=true",
)


def first_requests(sites):
    return {request.step: request for request in (from_bytes(asked) for _, asked, _ in sites.heard[::-1])}


@pytest.fixture(scope="module")
def honest(consortium, hospitals, keys):
    """A study file, and the first request of each kind in it."""
    sites = consortium(hospitals((90, 70)))
    study_file = sites.approved(*keys("ill"), *GLM, "privacy.epsilon=100", "dataset.bounds={age:[20,100]}")
    sites.carry_out(study_file)
    return study_file, first_requests(sites)


@pytest.fixture
def codes(consortium, hospitals):
    """Sends requests to a site that has answered none of their study, and gives its replies' codes."""

    def ask(study_file, *requests):
        sites = consortium(hospitals((90, 70)))
        sites.approve("north", study_file)
        with open_site(sites.folders["north"]) as north:
            return [from_bytes(north.answer(to_bytes(request))).code for request in requests]

    return ask


def test_too_few_slopes_cannot_turn_a_term_into_the_number_of_a_site(honest, codes):
    """Scoring then failed if, and only if, a test row had a large value there."""
    study_file, asked = honest
    request = asked["predictions"]
    weights = request.query.weights | {SLOPES: request.query.weights[SLOPES][:, :1]}
    assert codes(study_file, replace(request, query=replace(request.query, weights=weights))) == [
        "out_of_plan"
    ]


@pytest.mark.parametrize(
    "change",
    [
        {"shares": {"pain": {"mild": [0.0] * 4}}},
        {"filling": {"age": {"(constant)": [0.0, 0.0]}}},
        {"sites": {"north": [1.0], "south": [1.0]}},
        {"knots": {"cr(age)": np.arange(30.0).tolist()}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_encoder_holds_nothing_that_fits_only_some_numbers_of_rows(honest, codes, change):
    study_file, asked = honest
    request = asked["predictions"]
    encoding = request.encoding | {"encoder": request.encoding["encoder"] | change}
    assert codes(study_file, replace(request, encoding=encoding)) == ["out_of_plan"]


def test_a_failure_after_the_noise_is_repeated_and_not_tried_again(honest, codes, monkeypatch):
    """A sum can be too large for its masks. Each try would be one more noised test of its size."""
    study_file, asked = honest
    draws = []

    def too_large(values, *_):
        draws.append(values)
        return values + 1e30

    monkeypatch.setattr(discrete, "noised_on_grid", too_large)
    assert codes(study_file, *[asked[PrivateGram.name]] * 3) == ["diverged"] * 3
    assert len(draws) == 1


def test_where_only_masks_protect_a_sum_it_does_not_leave_by_site(consortium, hospitals, keys, codes):
    sites = consortium(hospitals((90, 70)))
    study_file = sites.approved(*keys("ill"), *GLM, "privacy.epsilon=inf")
    run = sites.carry_out(study_file)
    asked = first_requests(sites)
    unmasked = {step for step, request in asked.items() if request.by_site}
    assert unmasked == {"site means", "site intercepts"}
    assert run.table("table_one")["client"].isna().all()
    steps = (NumberHistograms.name, "Gram matrix", "counts", "gradient", "Hessian")
    assert set(codes(study_file, *(replace(asked[step], by_site=True) for step in steps))) == {"out_of_plan"}
    text = " ".join(what_leaves(sites.reviews[0].design))
    assert "as the site's own: the site's sum of its rows' terms; for its intercept" in text
    assert text.count("unmasked") == 1 and "a line for each site" in text
