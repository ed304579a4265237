"""Settings, cards and the policy take only their own types, and say so in fedsim's words."""

import json
import math
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

from fedsim import Experiment, Optimizer, Privacy
from fedsim.errors import SettingsError
from fedsim.sites.cards import Card, Invitation, read_card
from fedsim.sites.description import Description
from fedsim.sites.site.policy import read_policy
from fedsim.sites.study_file import parse_study_file

STORED = Path(__file__).parents[1] / "format1" / "sites"


@pytest.mark.parametrize("value", [True, np.True_, "1", [1], Decimal(1), np.array(1.0), math.nan, None])
@pytest.mark.parametrize("key", ["rounds", "participation"])
def test_nothing_else_is_taken_for_a_number(key, value):
    with pytest.raises(SettingsError, match=f"^{key} must be a"):
        Experiment(**{key: value})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rounds": 2.0}, "rounds must be a whole number of at least 0, not 2.0."),
        ({"dropout": 1}, "dropout must be a number of at least 0 and below 1, not 1."),
        ({"seed": "auto"}, "seed must be a whole number of at least 0, not 'auto'."),
        ({"fast": 1}, "fast must be true or false, not 1."),
        ({"privacy": {"epsilon": 1}}, "privacy must be a fedsim.Privacy(...), not {'epsilon': 1}."),
    ],
)
def test_a_refusal_names_the_key_and_what_it_needs(settings, message):
    with pytest.raises(SettingsError) as error:
        Experiment(**settings)
    assert str(error.value) == message


def test_numbers_are_stored_as_pythons_own():
    values = Experiment(rounds=np.int64(2)).rounds, Optimizer(lr=1).lr, Privacy(delta=np.float32(0.5)).delta
    assert [type(value) for value in values] == [int, float, float]


@pytest.mark.parametrize("line", ["min_rows = 'auto'", "lifetime_epsilon = nan", "trust = 'local'"])
def test_a_policy_with_a_wrong_type_is_refused(line, tmp_path):
    (file := tmp_path / "policy.toml").write_text(line)
    with pytest.raises(SettingsError, match=f"The policy's {line.split()[0]} must be"):
        read_policy(file)


@pytest.mark.parametrize(
    ("kind", "change"),
    [(Card, {"name": 1}), (Invitation, {"port": "443"}), (Description, {"rows": 0})],
)
def test_a_stored_card_is_read_in_any_unicode_encoding_and_a_damaged_one_is_refused(kind, change, tmp_path):
    content = json.loads((STORED / "north" / f"{kind.__name__.lower()}.json").read_bytes())
    file = tmp_path / "card.json"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        file.write_text(json.dumps(content), encoding)
        assert vars(read_card(file, kind, "site init")).items() >= content.items()
    for damaged in (content | change, content | {"other": 1}, {}, []):
        file.write_text(json.dumps(damaged))
        with pytest.raises(SettingsError, match="or is damaged"):
            read_card(file, kind, "site init")


@pytest.mark.parametrize("name", ["exact", "private", "waiting"])
def test_a_stored_study_file_keeps_its_text_and_a_wrong_type_in_it_is_named(name):
    text = (STORED / f"{name}.json").read_text("utf-8")
    assert parse_study_file(text, name).text == text
    with pytest.raises(SettingsError, match=r"is damaged \(.*sites: "):
        parse_study_file(json.dumps(json.loads(text) | {"sites": "ab"}), name)
