"""Stand-ins for the GPU kernels that vLLM calls. They compute nothing."""

from types import SimpleNamespace

import torch


def _nothing(*args, **kwargs):
    return None


_LIBRARIES = []


def silence_compiled_ops():
    """An op that returns tensors gets its fake implementation, which makes them in the right shapes."""
    import vllm._custom_ops  # noqa: F401
    from torch._library.simple_registry import singleton

    for name in torch._C._dispatch_get_all_op_names():
        space, _, op = name.partition("::")
        if not (space.startswith("_") and "_C" in space) or not _is_only_for_cuda(name):
            continue
        packet, _, overload = op.partition(".")
        schema = getattr(getattr(getattr(torch.ops, space), packet), overload or "default")._schema
        fake = singleton.find(name).fake_impl.kernel
        if stand_in := _RESULTS.get(op) or (fake and fake.func if schema.returns else _nothing):
            _LIBRARIES.append(library := torch.library.Library(space, "IMPL"))
            library.impl(op, stand_in, "CPU")


def _is_only_for_cuda(name):
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return has(name, "CUDA") and not has(name, "CPU")


def _first_experts(scores, groups, kept_groups, top_k, *_):
    return torch.ones(len(scores), top_k), torch.arange(top_k, dtype=torch.int32).repeat(len(scores), 1)


def _boundary(residual, x, post, *_):
    streams = residual.new_zeros(residual.shape[:-1], dtype=torch.float32)
    return residual[:, 0].clone(), streams, residual.clone(), torch.empty(0), torch.empty(0)


def _expert_zero(weights, ids, *_):
    """Small blocks that glibc has kept at hand are not zeroed."""
    ids.zero_()


_RESULTS = {"grouped_topk": _first_experts, "hy_v4_ihc_boundary": _boundary}
_RESULTS |= dict.fromkeys(("topk_softmax", "topk_sigmoid"), _expert_zero)


class _Idle(SimpleNamespace):
    """A library or a compiled kernel, whose every function does nothing."""

    __call__ = _nothing

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _nothing


class _Compiler:
    """CuTe's, which takes its options in brackets."""

    def __call__(self, *args, **kwargs):
        return _Idle()

    def __getitem__(self, options):
        return self


def _like_input(x, *args, **kwargs):
    return torch.empty_like(x)


def silence_libraries():
    import flashinfer.jit.core
    import flashinfer.norm
    import triton
    from cutlass import cute
    from tilelang.jit import JITImpl
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16, ll_fp32w
    from vllm.utils import deep_gemm
    from vllm.utils import flashinfer as vllm_flashinfer

    compiled = _Idle(n_regs=32, metadata=SimpleNamespace(shared=0))
    triton.runtime.JITFunction.run = triton.runtime.Autotuner.run = lambda *_, **__: compiled
    cute.compile, JITImpl.compile, JITImpl.__call__ = _Compiler(), _Compiler(), _nothing
    vllm_flashinfer.has_nvidia_artifactory = lambda: False  # On sm100 vLLM would ask NVIDIA's server.
    deep_gemm._import_deep_gemm = _Idle
    ll_bf16.is_available = ll_fp32w.is_available = lambda: False
    flashinfer.norm.gemma_rmsnorm, flashinfer.norm.gemma_fused_add_rmsnorm = _like_input, _nothing
    flashinfer.jit.core.check_cuda_arch = _nothing
    flashinfer.jit.core.JitSpec.build_and_load = lambda *_, **__: _Idle()
