"""Prints what `test_compile.py` asks about sm90's main loops, from a process in which Triton compiles."""

import importlib
import json
import sys
from functools import partial

import torch

from qmoe_kernels import fused_moe, get_scheme
from qmoe_kernels.selfcheck import audit
from qmoe_kernels.selfcheck.binary import read_binary
from qmoe_kernels.selfcheck.samples import SAMPLES
from qmoe_kernels.triton.launching.compiling import compile_launch
from qmoe_kernels.triton.launching.launch import Launch
from qmoe_kernels.triton.launching.target import TARGETS
from qmoe_kernels.triton.primitives import intrinsics
from qmoe_plugin.bench.layer import Layer, Routing
from qmoe_plugin.bench.shapes import SHAPES

H100 = TARGETS["sm90"]
NAMED = {sample.name: sample for sample in SAMPLES}


def loop_of(launch):
    return len(read_binary(compile_launch(launch, H100)).loop)


def products(name, model, tokens):
    """The launches of gate and up, and of down."""
    shape = SHAPES[model]
    sizes = (shape.projected, shape.hidden), (shape.hidden, shape.intermediate)
    weights = [audit.blank_weight(NAMED[name], (shape.experts, *size)) for size in sizes]
    x, index = torch.empty(tokens, shape.hidden).bfloat16(), torch.zeros(tokens, shape.top_k).int()
    call = partial(fused_moe, x, *weights, index, index.float(), activation=shape.activation)
    return [each for each in audit.launches(call, H100) if each.kernel.__name__ == "product"]


def prefill(name, model):
    """Instructions for each weight."""
    found = [(loop_of(each), each.arguments[-1]) for each in products(name, model, 4096)]
    return [length * 32 * plan.warps / (plan.channels * plan.x.depth) for length, plan in found]


def fp8_beside_vllm():
    """Each loop's instructions for one token, with the tiles that each would choose."""
    vllm_kernel = importlib.import_module("qmoe_plugin.bench.gpu_peers.vllm_kernel")
    ours, theirs = products("fp8-block x fp8-block-1x128", "qwen3-30b", 1), []
    scope = vllm_kernel._functions(torch.device("cpu")).invoke_fused_moe_triton_kernel.__globals__
    kernel = scope["fused_moe_kernel"]

    def record(*arguments, grid, warmup, **keywords):
        named = [keywords.pop(name) for name in kernel.arg_names[len(arguments) :] if name in keywords]
        assert keywords.keys() <= {"num_warps", "num_stages"}
        theirs.append(Launch(kernel, (), (*arguments, *named), keywords))

    kernel.run = record
    vllm_kernel.compiled = lambda function: function
    layer = Layer.random(SHAPES["qwen3-30b"], torch.device("cpu"))
    (contender,) = vllm_kernel.vllm_kernel(layer, get_scheme("fp8-block"))
    contender.load()(layer.batch(1, Routing.EVEN))()
    return [[*map(loop_of, pair)] for pair in zip(ours, theirs, strict=True)]


def faults_without_the_wait():
    intrinsics.dot._unsafe_update_src(intrinsics.dot.src.replace("settle(total, TARGET)", "total"))
    return [found.faults for found in audit.audit(H100, "int4-g64 x bfloat16, 1 tokens".__eq__)]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
