"""PyTorch's private names stand in `_torch_compat.py` alone, and this PyTorch has each of them."""

import ast
import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from gradhook import _torch_compat
from models import mlp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

COMPAT = Path(_torch_compat.__file__)
OTHERS = sorted(set(COMPAT.parent.rglob("*.py")) - {COMPAT})

# By what has them. A name may be followed by the oldest PyTorch that is known to have it, or else by
# others of which one will do.
NAMES = {
    "torch": "_C _foreach_add_ _foreach_copy_ _foreach_mul_",
    "torch._C": "_current_autograd_node _current_graph_task_id",
    "Variable": "_execution_engine",
    "Tensor": "_make_subclass _post_accumulate_grad_hooks _version",
    "DTensor": "_local_tensor _spec",
    "Module": "_buffers _forward_pre_hooks _forward_pre_hooks_with_kwargs _modules _parameters",
    "compiled module": "_orig_mod",
    "checkpointed module": "_checkpoint_wrapped_module",
    "GradScaler": "_per_optimizer_states _scale",
    "Optimizer": "_optimizer_step_post_hooks",
    "Optimizer.step": "hooked",
    "Muon": "_init_group>=2.9",
    "distributed_c10d": "_get_process_group_store _world",
    "_world": "pg_group_ranks pg_map",
    "ProcessGroup": "_device_types _get_backend",
    "ProcessGroupGloo": "_set_default_timeout options",
    "ProcessGroupGloo.options": "_timeout",
    "DDP": """_build_debug_param_to_name_mapping _build_params_for_reducer _comm_hooks
        _ddp_init_helper _delay_all_reduce_all_params _divide_by_initial_world_size
        _get_ddp_logging_data _join_config _module_parameters
        _static_graph_delay_allreduce_enqueued _use_python_reducer bucket_bytes_cap reducer
        require_manual_backward_finalization>=2.16""",
    "DDP.reducer": "_remove_autograd_hooks _set_static_graph",
    "tensor-parallel DDP's parameter": "_st_info",
    "torch.distributed": "_composable",
    "torch.distributed.utils": "_to_kwargs",
    "replicate": "DDP",
    "replicate's state": "_init_args _init_kwargs has_initialized lazy_init",
    "replicate's state after forward": "_ddp",
    "torch.distributed.fsdp": "_fully_shard",
    "_fully_shard": "_fsdp_collectives",
    "_fsdp_collectives": "DefaultAllReduce>=2.16",
    "locals of foreach_reduce": "fsdp_params postdivide_factor",
    "torch.distributed.checkpoint": "state_dict_loader state_dict_saver",
    "locals of dcp.load": "storage_reader",
    "FSDPModule": "_get_fsdp_state",
    "FSDPState": """_comm_ctx _fsdp_param_groups|_fsdp_param_group _mp_policy
        _root_post_backward_final_callback _state_ctx finalize_backward>=2.16""",
    "FSDPStateContext": "all_states post_backward_final_callback_queued",
    "FSDPCommContext": "all_gather_stream reduce_scatter_stream",
    "FSDPParamGroup": """_all_reduce_comm>=2.16 _all_reduce_hook _partial_reduce_output device
        fsdp_params mesh_info""",
    "HSDPMeshInfo": "mesh replicate_process_group shard_process_group",
    "FSDPParam": """_orig_size _unsharded_dtensor_spec|_tp_spec _unsharded_param fsdp_placement
        mp_policy offload_to_cpu padded_sharded_param_size sharded_param
        unsharded_accumulated_grad unsharded_grad_dtype>=2.16""",
}
CASES = [(owner, entry) for owner, entries in NAMES.items() for entry in entries.split()]


def members_by_owner():
    from torch.distributed import checkpoint as dcp
    from torch.distributed._composable.replicate import replicate
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

    def split():
        return parallelize_module(mlp(), mesh["tensor"], {"0": ColwiseParallel()})

    def after_forward(model):
        model(torch.ones(1, 32))
        return model

    def ddp():
        model = DistributedDataParallel(mlp(), static_graph=True)
        with model.join():
            return model

    def plain_for_ddp():
        _pre_dp_module_transform(model := split())
        return model[0].weight

    def state():
        return after_forward(
            fully_shard(split(), mesh=mesh["replicate", "shard"])
        )._get_fsdp_state()

    def group():
        return (getattr(own := state(), "_fsdp_param_groups", None) or [own._fsdp_param_group])[0]

    def locals_of(function):
        code = inspect.unwrap(function).__code__
        return type("Frame", (), dict.fromkeys(code.co_varnames + code.co_cellvars))

    def collectives():
        return importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_collectives")

    mesh = init_device_mesh("cpu", (1, 1, 1), mesh_dim_names=("replicate", "shard", "tensor"))
    owners = {
        "torch": lambda: torch,
        "torch._C": lambda: torch._C,
        "Variable": lambda: torch.autograd.Variable,
        "Tensor": lambda: torch.ones(1),
        "DTensor": lambda: split()[0].weight,
        "Module": mlp,
        "compiled module": lambda: torch.compile(mlp()),
        "checkpointed module": lambda: checkpoint_wrapper(mlp()),
        "GradScaler": lambda: torch.amp.GradScaler("cpu"),
        "Optimizer": lambda: torch.optim.SGD(mlp().parameters()),
        "Optimizer.step": lambda: type(owners["Optimizer"]()).step,
        "Muon": lambda: torch.optim.Muon,
        "distributed_c10d": lambda: dist.distributed_c10d,
        "_world": lambda: dist.distributed_c10d._world,
        "ProcessGroup": lambda: dist.group.WORLD,
        "ProcessGroupGloo": lambda: dist.group.WORLD._get_backend(torch.device("cpu")),
        "ProcessGroupGloo.options": lambda: owners["ProcessGroupGloo"]().options,
        "DDP": ddp,
        "DDP.reducer": lambda: ddp().reducer,
        "tensor-parallel DDP's parameter": plain_for_ddp,
        "torch.distributed": lambda: dist,
        "torch.distributed.utils": lambda: dist.utils,
        "replicate": lambda: sys.modules[replicate.__module__],
        "replicate's state": lambda: replicate.state(replicate(mlp())),
        "replicate's state after forward": lambda: replicate.state(after_forward(replicate(mlp()))),
        "torch.distributed.fsdp": lambda: dist.fsdp,
        "_fully_shard": lambda: dist.fsdp._fully_shard,
        "_fsdp_collectives": collectives,
        "locals of foreach_reduce": lambda: locals_of(collectives().foreach_reduce),
        "torch.distributed.checkpoint": lambda: dcp,
        "locals of dcp.load": lambda: locals_of(dcp.load),
        "FSDPModule": lambda: fully_shard(mlp(), mesh=mesh["shard"]),
        "FSDPState": state,
        "FSDPStateContext": lambda: state()._state_ctx,
        "FSDPCommContext": lambda: state()._comm_ctx,
        "FSDPParamGroup": group,
        "HSDPMeshInfo": lambda: group().mesh_info,
        "FSDPParam": lambda: group().fsdp_params[0],
    }
    members = {}
    for owner, make in owners.items():
        try:
            members[owner] = dir(make())
        except Exception as error:
            members[owner] = repr(error)
    return members


@pytest.fixture(scope="module")
def members():
    return ranks.run(1, members_by_owner)[0]


@pytest.mark.parametrize(("owner", "entry"), CASES)
def test_this_pytorch_has(members, owner, entry):
    names, _, oldest = entry.partition(">=")
    if oldest and torch.__version__ < oldest:
        pytest.skip(f"it is needed from PyTorch {oldest}")
    assert isinstance(members[owner], list), f"the way to {owner} has changed: {members[owner]}"
    assert set(names.split("|")) & set(members[owner]), f"{owner} no longer has {names}"


def private_names(path):
    """Those of other objects, as attributes, in imports from PyTorch, or as strings."""
    nodes, found = list(ast.walk(ast.parse(path.read_text()))), set()
    in_f_strings = {
        text for node in nodes if isinstance(node, ast.JoinedStr) for text in node.values
    }
    for node in set(nodes) - in_f_strings:
        if isinstance(node, ast.Attribute):
            if ast.unparse(node.value) not in ("self", "super()"):
                found.add(node.attr)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            found.update(str(node.value).split("."))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [
                f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names
            ]
            found.update(
                part for name in names if name.startswith("torch") for part in name.split(".")
            )
    return {name for name in found if re.fullmatch(r"_[A-Za-z]\w*", name)}


def test_the_list_has_every_private_name_that_is_used():
    listed = {name for _, entry in CASES for name in re.findall(r"\b_\w+", entry)}
    assert private_names(COMPAT) == listed


def test_the_list_has_every_name_whose_absence_would_go_unnoticed():
    listed = {name for _, entry in CASES for name in re.findall(r"\w+", entry)}
    optional = set(re.findall(r'(?:get|has)attr\([^"\n]+"(\w+)"', COMPAT.read_text()))
    assert "mp_policy" in optional
    assert optional - listed <= {"grad", "get_group_store"}  # These are public.


def test_no_other_module_has_a_private_name_of_pytorchs(repository):
    # Ruff lets the adapters use a few of the frameworks' names, and lists them.
    allowed = set(re.findall(r'"(_\w+)",', (repository / "pyproject.toml").read_text()))
    allowed |= {"_asdict", "_fields", "_replace"}  # Of named tuples.
    allowed |= {"_FabricModule", "_forward_module", "_strategy"}  # Of Lightning.
    ours = set()
    for path in OTHERS:
        ours |= {path.stem, path.parent.name}
        ours |= set(re.findall(r"(?m)(?:def |class |self\.|^)(_\w+)", path.read_text()))
    pytorchs = private_names(COMPAT)
    # Otherwise ruff would let other modules reach into our own member of that name.
    assert not allowed & {*re.findall(r"self\.(_\w+)", "".join(map(Path.read_text, OTHERS)))}
    for path in OTHERS:
        used = private_names(path)
        assert not used - ours - allowed, path
        assert not used & pytorchs, path
        assert not re.search(r"f_locals|currentframe|_getframe", path.read_text()), path
