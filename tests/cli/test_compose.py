import dataclasses
import math
import string

import pytest
from hydra import compose as hydra_compose
from hydra import initialize_config_dir, version
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

import fedsim
from fedsim import Experiment, Plugin
from fedsim.cli.composer import Composer
from fedsim.cli.config_files import PACKAGED
from fedsim.cli.conversion import to_experiment
from fedsim.errors import SettingsError
from fedsim.settings.plugins import BUILT_IN, keywords

COMPOSER = Composer()
PRESETS = COMPOSER.files.options("experiment")
OFFERED_TO_MODELS = {"input_shape", "n_features", "n_classes", "n_outputs"}


def one(*words):
    ((_, tree),) = COMPOSER.combinations(words, sweep=False)
    return to_experiment(tree)


def many(*words):
    return [to_experiment(tree) for _, tree in COMPOSER.combinations(words, sweep=True)]


def write(folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text, encoding="utf-8")


def test_the_defaults_are_those_of_experiment():
    assert fedsim.compose([]) == Experiment()


def test_the_files_have_every_field_of_experiment():
    tree = COMPOSER.files.load("config")
    assert set(tree) == {field.name for field in dataclasses.fields(Experiment)}
    for group, kind in [
        ("optimizer", fedsim.Optimizer),
        ("privacy", fedsim.Privacy),
        ("explain", fedsim.Explain),
    ]:
        assert set(tree[group]) - {"enabled"} == {field.name for field in dataclasses.fields(kind)}


@pytest.mark.parametrize("group", list(BUILT_IN))
def test_the_files_have_every_built_in_and_its_arguments(group):
    assert set(COMPOSER.files.options(group)) - {"auto"} == set(BUILT_IN[group])
    arguments = {name: keywords(Plugin(name).load(group)) - OFFERED_TO_MODELS for name in BUILT_IN[group]}
    for name in BUILT_IN[group]:
        keys = set(COMPOSER.files.load(f"{group}/{name}")[group]) - {"_target_"}
        assert keys == (arguments[name] if group == "dataset" else set().union(*arguments.values())), name


@pytest.mark.parametrize(
    "words",
    [
        ["+experiment=mnist_dp", "privacy=laplace", "privacy.epsilon=inf", "optimizer.lr=1e-2"],
        ["+experiment=ehms_paper", "partition=uni", "patience=null", "+hooks={a:{_target_:b.C}}"],
        [
            "strategy=fedadam",
            "+strategy.fraction_fit=0.5",
            "~strategy.tau",
            "model.hidden=[8,4]",
            "seed=${warmup}",
        ],
    ],
)
def test_values_are_set_as_hydra_itself_sets_them(words):

    with initialize_config_dir(str(PACKAGED), version_base="1.3"):
        theirs = OmegaConf.to_container(hydra_compose("config", words), resolve=True)
    assert next(COMPOSER.combinations(words, sweep=False))[1] == theirs


def test_a_callers_own_hydra_is_left_alone(tmp_path):
    write(tmp_path, "config.yaml", "mine: 1")
    with initialize_config_dir(str(tmp_path), version_base="1.2"):
        assert fedsim.compose(["seed=3"]).seed == 3
        assert str(version.getbase()) == "1.2"
        assert hydra_compose("config").mine == 1


@pytest.mark.parametrize("preset", PRESETS)
def test_groups_on_the_command_line_beat_every_preset(preset):
    chosen = ["partition=shards", "model=mlp", "optimizer=adam", "privacy=none", "explain=default"]
    experiment = one(f"+experiment={preset}", *chosen)
    assert [Plugin.of(part).target for part in (experiment.partition, experiment.model)] == ["shards", "mlp"]
    assert experiment.optimizer == fedsim.Optimizer(name="adam")
    assert not experiment.privacy.enabled and experiment.explain is not None


def test_the_thesis_grid_differs_only_in_privacy():
    none, gaussian, laplace = many("+experiment=mnist_dp", "privacy=none,gaussian,laplace")
    assert (laplace.privacy.epsilon, laplace.privacy.clip, laplace.privacy.accounting) == (10, 10, "basic")
    assert dataclasses.replace(none, privacy=gaussian.privacy) == gaussian
    assert (none.optimizer.lr, none.optimizer.batch_size, none.explain) == (0.1, None, None)


def test_an_epsilon_turns_privacy_on_unless_it_is_none():
    assert not one().privacy.enabled
    assert one("privacy.epsilon=inf").privacy.epsilon == math.inf
    assert one("privacy.epsilon=1").privacy.enabled
    assert not one("privacy=none", "privacy.epsilon=1").privacy.enabled


@pytest.mark.parametrize(
    ("group", "before"),
    [("strategy", "strategy=fedadam"), ("partition", "+experiment=ehms_paper"), ("dataset", "dataset=table")],
)
def test_a_users_class_inherits_no_arguments(group, before):
    experiment = one(before, f"+{group}.mode=ação", f"{group}._target_=mine.Thing")
    assert getattr(experiment, group) == Plugin("mine.Thing", mode="ação")


def test_nested_targets_and_both_forms_of_hooks():
    nested = one("strategy._target_=a.Wrapper", "+strategy.inner._target_=a.Inner", "+strategy.inner.rate=2")
    assert nested.strategy == Plugin("a.Wrapper", inner=Plugin("a.Inner", rate=2))
    assert one("+hooks.mine._target_=a.Hook", "+hooks.mine.k=1").hooks == {"mine": Plugin("a.Hook", k=1)}
    listed = one("hooks=[{_target_:a.Hook,k:1},a.other]", "hooks.0.k=2")
    assert listed.hooks == (Plugin("a.Hook", k=2), Plugin("a.other"))


def test_a_users_files_add_options_and_beat_their_preset(tmp_path):
    write(tmp_path, "strategy/my_rule.yaml", "_target_: mine.Rule\nrate: ${seed}")
    write(tmp_path, "privacy/strict.yaml", "mechanism: laplace\nclip: 3")
    write(tmp_path, "partition/mine.yaml", "_target_: mine.deal")
    write(tmp_path, "hooks/watch.yaml", "watch:\n  _target_: mine.watch")
    words = ["+experiment=mnist_dp", "strategy=my_rule", "privacy=strict", "privacy.epsilon=2", "seed=5"]
    experiment = fedsim.compose([*words, "+hooks=watch"], config_dir=tmp_path)
    assert experiment.strategy == Plugin("mine.Rule", rate=5)
    assert (experiment.privacy.clip, experiment.privacy.epsilon) == (3, 2)
    assert experiment.hooks == {"watch": Plugin("mine.watch")}
    assert fedsim.compose(["+experiment=ehms_paper", "partition=mine"], tmp_path).partition == "mine.deal"


@pytest.mark.parametrize(
    ("name", "text", "word", "message"),
    [
        ("strategy/fedprox.yaml", "_target_: mine.Rule", "seed=0", "Rename it"),
        ("strategy/mine.yaml", "a: [", "strategy=mine", "mine.yaml"),
        ("strategy/mine.yaml", "rate: 1", "strategy=mine", "needs a _target_"),
        ("experiment/mine.yaml", "rounds: 1", "+experiment=mine", "@package _global_"),
        (
            "experiment/mine.yaml",
            "# @package _global_\nround: 1",
            "+experiment=mine",
            "Did you mean 'rounds'",
        ),
        ("experiment/mine.yaml", "# @package _global_\nseed: ${sed}", "+experiment=mine", "value of seed"),
    ],
)
def test_mistakes_in_a_users_files(tmp_path, name, text, word, message):
    write(tmp_path, name, text)
    with pytest.raises(SettingsError, match=message):
        fedsim.compose([word], tmp_path)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("+experiment=ehms_nonunii", "Did you mean 'ehms_nonuni'"),
        ("+experimnt=ehms_uni", "Did you mean 'experiment'"),
        ("dataset=mnsit", "Did you mean 'mnist'"),
        ("datset=mnist", "Did you mean 'dataset'"),
        ("dataset=patients.csv", "dataset=table dataset.path=patients.csv"),
        ("dataset.target=y", "goes with dataset=table"),
        ("model._target_=mpl", "Did you mean 'mlp'"),
        ("privacy.epsilom=1", "Did you mean 'privacy.epsilon'"),
        ("+privacy.epsilom=1", "Did you mean 'privacy.epsilon'"),
        ("epsilon=1", "Did you mean 'privacy.epsilon'"),
        ("strategy.name=x", r"\+strategy.name=x"),
        ("privacy.trust=centrl", "Did you mean 'central'"),
        ("privacy.epsilon=-1", "privacy.epsilon must be"),
        ("rounds=ten", "rounds must be a whole number"),
        ("rounds=(3", "rounds must be a whole number"),
        ("rounds", "KEY=VALUE"),
        ("seed=1,2", "add -m"),
        ("seed=${nothing}", "value of seed"),
        ("+seed.x=1", "Cannot set seed.x"),
        ("~privacy", "cannot be removed"),
        ("~dataset._target_", "needs a _target_"),
        ("hooks.mine._target_=a.B", r"\+hooks.mine"),
        ("+experiment=[ehms_uni,ehms_paper]", "There is no preset"),
        ("privacy=[1]", "privacy must hold keys"),
        ("hydra/launcher=joblib", "command line"),
    ],
)
def test_a_mistake_names_its_remedy(word, message):
    with pytest.raises(SettingsError, match=message):
        fedsim.compose([word]) if word.startswith("hydra") else one(word)


@pytest.mark.parametrize(
    "name",
    [
        "ação.csv",
        "dose (mg)",
        "a, b",
        "${b}",
        r"C:\new\${x}\(y)",
        "007",
        "1.50",
        "true",
        "auto",
        "[a] [b]",
        "it's",
        "a=b",
    ],
)
def test_names_arrive_as_typed(name):
    experiment = one("dataset=table", f"dataset.path={name}", f"dataset.target={name}", f"output={name}")
    assert experiment.dataset == Plugin("table", path=name, target=name)
    assert experiment.output == name


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("drop=[dose (mg),ação]", ["dose (mg)", "ação"]),
        (
            "drop=[patient's age, 'a,b', \"c]\", size [cm], (0,5], ${b}]",
            ["patient's age", "a,b", "c]", "size [cm]", "(0,5]", "${b}"],
        ),
        ("positive=[1,2.0,no]", ["1", "2.0", "no"]),
        ("target='null'", "null"),
        ("bounds={cidade:[São Paulo,Rio],a:b:[0,1]}", {"cidade": ["São Paulo", "Rio"], "a:b": [0, 1]}),
        ("target='dose (mg)'", "dose (mg)"),
        ("bounds={dose (mg):[0,1.5], 'a,b':[-1,1]}", {"dose (mg)": [0, 1.5], "a,b": [-1, 1]}),
    ],
)
def test_lists_and_quotes(word, value):
    assert list(one("dataset=table", f"dataset.{word}").dataset.arguments.values()) == [value]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.text(string.punctuation + "aã1 ", min_size=1, max_size=8))
def test_any_unquoted_name_arrives_as_typed(name):
    assume(name.strip()[:1] not in "'\"" and name != "???")
    assert one("dataset=table", f"dataset.target={name}").dataset.arguments == {"target": name}


def test_sweeps_cross_their_values_and_name_each_run():
    runs = list(COMPOSER.combinations(["partition=uni,nonuni", "rounds=3", "seed=range(2)"], sweep=True))
    assert [label for label, _ in runs] == [
        f"partition={p} seed={s}" for p in ("uni", "nonuni") for s in (0, 1)
    ]
    assert [each.model.arguments["hidden"] for each in many("model.hidden=[8],[8,4]")] == [[8], [8, 4]]
    assert len(many("+experiment=glob(ehms*)")) == 4
    tables = many("dataset=table", "dataset.target=ação,dose (mg, oral)", "dataset.drop=[a,b]")
    assert [each.dataset.arguments["target"] for each in tables] == ["ação", "dose (mg, oral)"]


def test_a_key_of_one_swept_option_skips_the_others():
    fedavg, fedprox = many("strategy=fedavg,fedprox", "strategy.proximal_mu=0.5")
    assert fedavg.strategy == Experiment().strategy and fedprox.strategy.arguments == {"proximal_mu": 0.5}
    with pytest.raises(SettingsError, match="goes with strategy=fedprox"):
        many("strategy=fedavg,median", "strategy.proximal_mu=0.5")


@pytest.mark.parametrize(
    ("word", "message"), [("rounds=range(1,5,0)", "must not be zero"), ("~optimizer={}", "cannot be removed")]
)
def test_words_that_parse_and_cannot_be_used_get_a_message(word, message):
    with pytest.raises(SettingsError, match=message):
        list(Composer().combinations([word], sweep=True))
