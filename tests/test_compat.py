"""Other libraries' private names still exist, and still do what each `compat.py` takes them to do."""

import inspect
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from qmoe_kernels import compat as torch_compat
from qmoe_plugin.models import compat as transformers_compat
from qmoe_plugin.vllm import compat as vllm_compat
from tests.tiny.families import config_of, random_model
from tests.vllm.engine import PROCESSES


def ignore(*arguments):
    return None


def test_a_modules_own_tensors():
    layer = nn.Linear(2, 2, bias=False)
    layer.child, layer.saved = nn.Linear(2, 2), nn.Buffer(torch.ones(1))
    layer.register_buffer("unsaved", torch.ones(1), persistent=False)
    layer.register_buffer("absent", None, persistent=False)
    assert torch_compat.own_parameters(layer)["weight"] is layer.weight
    assert list(torch_compat.own_tensors(layer)) == ["weight", "saved", "unsaved"]
    assert torch_compat.unsaved_buffers(layer) == ["unsaved"]


def test_every_table_of_hooks_is_known():
    tables = {name for name in vars(nn.Module()) if "hook" in name}
    assert tables == {*torch_compat.HOOK_STATE, *torch_compat._SAVE_HOOKS, *torch_compat._LOAD_HOOKS}
    model, everywhere = nn.Sequential(nn.ReLU()), nn.modules.module
    live = torch_compat.forward_hooks(model)
    with (
        model.register_forward_pre_hook(ignore),
        model[0].register_forward_hook(ignore),
        everywhere.register_module_forward_pre_hook(ignore),
        everywhere.register_module_forward_hook(ignore),
    ):
        assert sum(map(len, live)) == 4


@pytest.mark.parametrize(
    ("register", "kind"),
    [
        ("register_state_dict_post_hook", "state-dict"),
        ("register_backward_hook", "register_backward_hook"),
        ("register_hook", "gradient"),
        ("register_post_accumulate_grad_hook", "gradient"),
    ],
)
def test_hooks_that_cannot_move(register, kind):
    layer = nn.Linear(2, 2)
    getattr(layer.weight if kind == "gradient" else layer, register)(ignore)
    (found,) = (what for what, present in torch_compat.bound_hooks(layer).items() if present)
    assert kind in found


def test_tensors_and_ops():
    x, other, seen = torch.empty(4, device="meta"), torch.empty(4, device="meta"), []
    assert torch_compat.storage_of(x) == torch_compat.storage_of(x[1:]) != torch_compat.storage_of(other)

    class Watch(torch_compat.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs)

    before = torch_compat.write_count(x)
    with Watch():
        x.mul_(2).double()
        x.view(2, 2).T.reshape(4)
    assert torch_compat.write_count(x) > before
    assert list(map(torch_compat.is_mutating, seen[:2])) == [True, False]
    assert (seen[1].overloadpacket, seen[-1]) == (torch_compat.TO_COPY, torch_compat.UNSAFE_VIEW)

    kind = type("Kind", (torch.Tensor,), {"__torch_dispatch__": classmethod(ignore)})
    made = torch_compat.without_storage(kind, x.shape, torch.half, x.device)
    assert (type(made), made.shape, made.dtype, made.device) == (kind, x.shape, torch.half, x.device)
    twin = torch_compat.subclass_of(nn.Parameter, x)
    assert type(twin) is nn.Parameter and torch_compat.storage_of(twin) == torch_compat.storage_of(x)


def test_device_side_helpers():
    with pytest.raises(RuntimeError, match="the cause"):
        torch_compat.assert_on_device(torch.tensor(False), "the cause")
    assert [*inspect.signature(torch_compat.idle_gpu).parameters] == ["cycles"]


def test_grouped_matmuls():
    x, w, ends = torch.randn(3, 16), torch.randn(2, 16, 16).mT, torch.tensor([1, 3], dtype=torch.int32)
    torch.testing.assert_close(torch_compat.grouped_mm(x, w, ends), torch.cat([x[:1] @ w[0], x[1:] @ w[1]]))
    operands = x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn), torch.ones(3), torch.ones(2, 16), ends
    out = torch_compat.scaled_grouped_mm(*(operand.to("meta") for operand in operands))
    assert (out.shape, out.dtype) == ((3, 16), torch.bfloat16)


def test_the_default_store_and_the_limit_on_recompiles():
    dist.init_process_group("gloo", store=(store := dist.HashStore()), rank=0, world_size=1)
    try:
        before = store.num_keys()
        assert torch_compat.default_store().add("count", 2) == 2 and store.num_keys() == before + 1
    finally:
        dist.destroy_process_group()
    with torch._dynamo.config.patch(recompile_limit=8):
        torch_compat.allow_recompiles(9)
        assert torch._dynamo.config.recompile_limit == 9


def test_building_a_transformers_model():
    config = config_of("deepseek_v3")
    with torch.device("meta"):
        bare = transformers_compat.from_config(transformers.DeepseekV3Model, config, torch.half)
        model = transformers_compat.from_config(None, config, torch.half)
    assert (type(bare).__name__, type(model).__name__) == ("DeepseekV3Model", "DeepseekV3ForCausalLM")
    assert transformers_compat.from_config(None, transformers.ViTConfig(), torch.half) is None
    assert "e_score_correction_bias" in transformers_compat.kept_in_float32(model)
    assert any("61" in pattern for pattern in transformers_compat.ignored_on_load(model))
    gate_up, experts = torch.randn(3, 2), model.model.layers[1].mlp.experts
    expected = nn.functional.silu(gate_up[:, :1]) * gate_up[:, 1:]
    assert torch.equal(transformers_compat.apply_gate(experts, gate_up), expected)


def test_a_transformers_models_state():
    model = random_model("llama")
    layer = model.model.layers[0].mlp
    for module in model.modules():
        transformers_compat.mark_initialized(module, module is not layer.up_proj)
    layer.up_proj.weight, layer.gate_proj.weight = (nn.Parameter(torch.zeros(2, 2)) for _ in range(2))
    model.initialize_weights()
    assert layer.up_proj.weight.any() and not layer.gate_proj.weight.any()

    model.lm_head.weight = own = nn.Parameter(model.lm_head.weight + 1)
    transformers_compat.forget_ties(model)
    model.tie_weights()
    assert model.lm_head.weight is own

    assert not transformers_compat.has_adapter(model)
    assert "self._hf_peft_config_loaded = True" in inspect.getsource(type(model).add_adapter)


LAYERS = "vllm.model_executor.layers"
VLLM_SIGNATURES = {
    "vllm.v1.worker.utils:_allocate_kv_cache_buffer": "raw_size device",
    "vllm.v1.worker.gpu_worker:Worker._discardable_parameters": "self model",
    "vllm.config:VllmConfig._get_standalone_cpu_model_runner_unsupported_features": "self",
    "vllm.model_executor.models.registry:_run_in_subprocess": "fn",
    f"{LAYERS}.rotary_embedding:RotaryEmbedding._match_cos_sin_cache_dtype": "self query",
    f"{LAYERS}.fused_moe.routed_experts:RoutedExperts._expert_routing_tables": "self",
    f"{LAYERS}.fused_moe.router.cpu_router:CPURouter._compute_routing": (
        "self hidden_states router_logits indices_type input_ids"
    ),
}


def parameters_of(function):
    return list(inspect.signature(function).parameters)


def parameters_by_name(name):
    return parameters_of(pkgutil.resolve_name(name))


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        yield pool


@pytest.mark.engine
@pytest.mark.parametrize("name", VLLM_SIGNATURES)
def test_vllms_functions(name, pool):
    """In a new process, since starting an engine replaces some of them."""
    assert pool.submit(parameters_by_name, name).result() == VLLM_SIGNATURES[name].split()


@pytest.mark.engine
def test_the_host_ops_take_what_vllms_do():
    from vllm import _cpu_ops

    from qmoe_plugin.vllm.host import batch, sampling

    ours = {name: op for name, op in (vars(batch) | vars(sampling)).items() if name.endswith("_cpu")}
    theirs = {name: len(parameters_of(getattr(_cpu_ops, name))) for name in ours}
    assert ours and theirs == {name: len(parameters_of(op)) for name, op in ours.items()}


@pytest.mark.engine
def test_vllms_attributes():
    from vllm.config import ParallelConfig
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
    from vllm.model_executor.model_loader.reload.meta import capture_layer_to_meta
    from vllm.v1.core.sched.scheduler import Scheduler

    answers = {name for name in vars(vllm_compat.SupportsEverything) if name.startswith("_supports")}
    asked = {name for name in FusedMoEExperts.__abstractmethods__ if name.startswith("_")}
    assert asked <= answers <= set(dir(FusedMoEExperts))
    assert vllm_compat.front_end_count(ParallelConfig) == 1

    scheduler = SimpleNamespace()
    Scheduler.set_pause_state(scheduler, first := SimpleNamespace(name="first"))
    with vllm_compat.pause_state(scheduler, "second"):
        assert Scheduler.pause_state.fget(scheduler) == "second"
    assert Scheduler.pause_state.fget(scheduler) is first

    layer = nn.Linear(2, 2)
    assert any(capture_layer_to_meta(layer))
    vllm_compat.skip_layerwise_reload(layer)
    assert not any(capture_layer_to_meta(layer))


def test_the_managers_of_adapters():
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.worker_manager import WorkerLoRAManager

    assert inspect.getsource(LoRAModelManager.__init__).rstrip().endswith("self.model.lora_manager = self")
    assert [*inspect.signature(LoRAModelManager._get_punica_wrapper).parameters] == ["self", "module_name"]
    assert inspect.getsource(WorkerLoRAManager._load_adapter).count("self._lora_model_cls.from_") == 2


def test_what_sets_how_long_vllm_spins():
    from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
    from vllm.v1.engine import core

    parameters = inspect.signature(SpinCondition).parameters.values()
    assert [x.name for x in parameters if x.default is not x.empty] == ["busy_loop_s"]
    assert "_INPUT_SPIN_DURATION_S" in inspect.getsource(core.EngineCoreProc)
