"""How options, a DeepSpeed file and Accelerate's settings combine."""

import json

import pytest

from shardtune import TrainOptions, UserError
from shardtune.options.sharding import resolve_sharding

DEEPSPEED_LAUNCH = {"ACCELERATE_USE_DEEPSPEED": "true", "WORLD_SIZE": "4"}


@pytest.fixture
def resolve(tmp_path):
    def resolve(config=None, environ=(), **options):
        if config is not None:
            (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | config))
            options["deepspeed"] = str(tmp_path / "ds.json")
        return resolve_sharding(TrainOptions(**options), DEEPSPEED_LAUNCH | dict(environ))

    return resolve


def test_the_stage(resolve):
    assert resolve_sharding(TrainOptions(), {})[1].stage == 0
    assert resolve()[1].stage == 2
    assert resolve(zero_stage=0)[1].stage == 0
    assert resolve(deepspeed="ds_configs/zero3_offload.json")[1].stage == 3
    assert resolve({"zero_optimization": {"stage": "auto"}}, zero_stage=1)[1].stage == 1


def test_accelerates_own_settings_are_honoured(resolve):
    environ = {
        "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3",
        "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu",
        "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "none",
        "ACCELERATE_GRADIENT_CLIPPING": "0.5",
        "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "3",
        "ACCELERATE_MIXED_PRECISION": "bf16",
    }
    options, sharding = resolve(environ=environ, per_device_train_batch_size=2)
    assert sharding.config == {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}
    assert (options.max_grad_norm, options.global_batch_size, options.dtype) == (0.5, 24, "bf16")
    assert resolve(environ={"ACCELERATE_DEEPSPEED_CONFIG_FILE": "ds_configs/zero1.json"})[1].stage == 1


@pytest.mark.parametrize(
    ("config", "options", "size"),
    [
        ({"train_batch_size": "auto", "gradient_accumulation_steps": 1}, {}, 16),
        ({}, {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}, 24),
        ({}, {"gradient_accumulation_steps": 2}, 64),
        ({"train_batch_size": 40, "train_micro_batch_size_per_gpu": 5}, {}, 40),
        ({"train_micro_batch_size_per_gpu": 5, "gradient_accumulation_steps": 3}, {}, 60),
        ({"train_micro_batch_size_per_gpu": 1}, {"global_batch_size": 7}, 7),
    ],
)
def test_the_global_batch(resolve, config, options, size):
    resolved = resolve(config, **options)[0]
    assert (resolved.global_batch_size, resolved.per_device_train_batch_size) == (size, None)


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}, {}, "replace the parameter groups"),
        ({"scheduler": {"type": "WarmupLR"}}, {}, "replace the groups' learning rate schedule"),
        ({}, {"zero_stage": 3}, "zero_stage is 3, and .*ds.json makes it 2"),
        ({"gradient_clipping": 2.0}, {"max_grad_norm": 1}, "max_grad_norm is 1.0"),
        ({"train_batch_size": 8}, {"global_batch_size": 4}, "global_batch_size is 4"),
        ({"fp16": {"enabled": True}}, {"dtype": "bf16"}, "dtype is bf16"),
        ({"bf16": {"enabled": False}}, {"dtype": "bf16"}, "turns bf16 off"),
        ({"zero_optimization": {}}, {}, "names no zero_optimization.stage"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, {}, "needs stage 3"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_gradients": True}}, {}, "changes the gradient"),
        ({"communication_data_type": "bf16"}, {}, "rounds the sum"),
        (
            {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}},
            {"swa_start": 1},
            "averaging needs the trained weights in memory",
        ),
        ({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 3}}, {}, "does not divide the 4 ranks"),
        (None, {"deepspeed": "zero4"}, "neither a file nor one of"),
        (None, {"environ": {"ACCELERATE_USE_FSDP": "true"}}, "FSDP"),
    ],
)
def test_refusals(resolve, config, options, cause):
    with pytest.raises(UserError, match=cause):
        resolve(config, **options)


@pytest.mark.parametrize(("on_a_node", "size"), [("2", 2), ("4", 1)])
def test_gathers_are_kept_to_the_ranks_of_a_node(resolve, on_a_node, size):
    sharding = resolve(deepspeed="zero3_node", environ={"LOCAL_WORLD_SIZE": on_a_node})[1]
    assert sharding.config["zero_optimization"]["zero_hpz_partition_size"] == size
