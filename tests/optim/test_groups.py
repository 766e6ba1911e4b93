import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from tiny import make_model
from torch import nn

from shardtune import UserError, parameter_groups


def by_name(model, groups):
    """Each parameter's rate and decay, after checking that the groups share out the trainable ones."""
    held = [id(parameter) for group in groups for parameter in group["params"]]
    assert sorted(held) == sorted(id(parameter) for parameter in model.parameters() if parameter.requires_grad)
    assert all(group["params"] for group in groups)
    assert len({group["name"] for group in groups}) == len(groups)
    settings = {parameter: (group["lr"], group["weight_decay"]) for group in groups for parameter in group["params"]}
    return {name: settings[parameter] for name, parameter in model.named_parameters() if parameter in settings}


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3", "gemma3_text", "phi", "mixtral"])
def test_only_matrices_decay(family):
    model = make_model(family)
    expected = {name: (1, 0.01 if parameter.ndim > 1 else 0) for name, parameter in model.named_parameters()}
    assert by_name(model, parameter_groups(model, 1)) == expected


def test_norms_are_found_by_type_and_not_by_name():
    model = nn.ModuleDict(
        {"norm": nn.Linear(2, 2), "a": nn.RMSNorm(2), "b": nn.BatchNorm1d(2), "c": nn.LayerNorm((2, 2))}
    )
    assert [name for name, (_, decay) in by_name(model, parameter_groups(model, 1)).items() if decay] == ["norm.weight"]


def test_multipliers_compose():
    model = get_peft_model(make_model("llama"), LoraConfig(target_modules="all-linear", use_dora=True))
    groups = parameter_groups(model, 1, 0.1, lorap_lr_ratio=16, lr_multipliers={"mlp": 0.5, "*.layers.0.*": 3})
    for name, (rate, decay) in by_name(model, groups).items():
        assert rate == (16 if "lora_B" in name else 1) * (0.5 if "mlp" in name else 1) * (3 if ".0." in name else 1)
        assert decay == (0 if "magnitude" in name else 0.1)
    assert "lora_B/mlp/decay" in [group["name"] for group in groups]
    assert len(torch.optim.AdamW(groups).param_groups) == 12


def test_a_tied_weight_answers_to_either_name_once():
    model = make_model("llama")
    settings = by_name(model, parameter_groups(model, 1, lr_multipliers={"lm_head|embed_tokens": 2, "lm_head": 3}))
    assert settings["model.embed_tokens.weight"] == (6, 0.01)


def test_a_pattern_does_not_end_inside_a_number():
    model = nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(13))})
    settings = by_name(model, parameter_groups(model, 1, lr_multipliers={"layers.1": 2}))
    assert [name for name, (rate, _) in settings.items() if rate == 2] == ["layers.1.weight"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"lr_multipliers": {"head": 2}}, "'head' matches no"), ({"lorap_lr_ratio": 16}, "lorap_lr_ratio")],
)
def test_a_rule_that_matches_nothing_is_refused(settings, cause):
    with pytest.raises(UserError, match=cause):
        parameter_groups(nn.Linear(1, 1), 1, **settings)


def by_rate(groups, model):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {names[parameter]: (group["lr"], group["weight_decay"]) for group in groups for parameter in group["params"]}


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("adapts", [False, True])
@pytest.mark.parametrize("family", ["distilbert", "roberta", "llama"])
def test_the_head_keeps_the_rate_and_the_rest_is_multiplied(saved, capsys, family, adapts, as_list):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(saved(family))
    others = {"lr_multipliers": {r"layers?\.0": 0.5}}
    if adapts:
        config = LoraConfig(
            task_type="SEQ_CLS", target_modules="all-linear", use_dora=True, modules_to_save=["pre_classifier"]
        )
        model, others = get_peft_model(model, config), others | {"lorap_lr_ratio": 16}
    groups = parameter_groups(
        list(model.named_parameters()) if as_list else model, 1.0, finetune_lr_multiplier=0.25, **others
    )
    expected = {
        name: (
            (1 if "classifier" in name or "score" in name else 0.25)
            * (16 if "lora_B" in name else 1)
            * (0.5 if ".0." in name else 1),
            0.01 * (parameter.ndim > 1),
        )
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    assert by_rate(groups, model) == expected
    head = {"distilbert": "pre_classifier, classifier", "roberta": "classifier", "llama": "score"}[family]
    assert f"The task head ({head}) trains at the learning rate, and the rest" in capsys.readouterr().out


def test_a_head_of_any_name_is_what_lies_outside_the_backbone(saved):
    model = nn.ModuleDict({"score": transformers.AutoModel.from_pretrained(saved("bert")), "mine": nn.Linear(32, 2)})
    groups = parameter_groups(model, finetune_lr_multiplier=0.1)
    assert [(group["name"], group["multiplier"], len(group["params"]), "lr" in group) for group in groups[:2]] == [
        ("head/decay", 1, 1, False),
        ("head/no_decay", 1, 1, False),
    ]
    assert [group["name"] for group in groups[2:]] == ["backbone/decay", "backbone/no_decay"]


def test_at_one_and_without_a_task_head_everything_has_one_rate(saved, capsys):
    for kind, family, multiplier in (
        ("SequenceClassification", "bert", 1),
        ("MaskedLM", "bert", 0.1),
        ("CausalLM", "qwen2", 0.1),
    ):
        model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(saved(family))
        groups = parameter_groups(model, 2.0, finetune_lr_multiplier=multiplier)
        assert [(group["name"], group["lr"]) for group in groups] == [("decay", 2.0), ("no_decay", 2.0)]
        assert ("no task head" in capsys.readouterr().err) == (multiplier != 1)
