"""llama.cpp as a peer: the layer as a ggml graph, driven through ggml's C interface."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qmoe_kernels import CLAMPED_SWIGLU, SWIGLU, QmoeError, Scheme
from qmoe_kernels.schemes import MXFP4, NVFP4
from qmoe_plugin.bench.layer import Batch, Call, Contender, Layer

_F32, _I32 = 0, 26
_TYPES = {"Q4_0": 2, "Q5_0": 6, "Q8_0": 8, "Q2_K": 10, "Q3_K": 11, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14}
_TYPES |= {"MXFP4": 39, "NVFP4": 40}
_BY_SCHEME = {MXFP4: ["MXFP4"], NVFP4: ["NVFP4", "MXFP4"]}
_BY_BITS = {2: ["Q2_K"], 3: ["Q3_K"], 4: ["Q4_0", "Q4_K"], 5: ["Q5_0", "Q5_K"], 6: ["Q6_K"], 8: ["Q8_0"]}
_CONTEXT_BYTES = 1 << 18
_IGNORE_LOG = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)

# A result, then the arguments: pointer, int, int64_t, size_t, float, bool, text, void.
_LETTERS: dict[str, Any] = dict(
    zip("pilzfbtv", (c_void_p, c_int, c_int64, c_size_t, c_float, c_bool, c_char_p, None), strict=True)
)
_SIGNATURES = {
    "add": "pppp",
    "add_id": "ppppp",
    "backend_alloc_ctx_tensors_from_buft": "ppp",
    "backend_buffer_free": "vp",
    "backend_buft_name": "tp",
    "backend_cpu_buffer_type": "p",
    "backend_cpu_init": "p",
    "backend_cpu_reg": "p",
    "backend_cpu_set_n_threads": "vpi",
    "backend_get_device": "pp",
    "backend_graph_compute": "ipp",
    "backend_reg_get_proc_address": "ppt",
    "backend_supports_op": "bpp",
    "backend_tensor_set": "vppzz",
    "blck_size": "li",
    "build_forward_expand": "vpp",
    "cpu_has_avx2": "i",
    "free": "vp",
    "gallocr_alloc_graph": "bpp",
    "gallocr_free": "vp",
    "gallocr_new": "pp",
    "get_data": "pp",
    "get_type_traits": "pi",
    "log_set": "vpp",
    "mul": "pppp",
    "mul_mat_id": "ppppp",
    "new_graph": "pp",
    "new_tensor_3d": "ppilll",
    "quantize_chunk": "zipplllp",
    "row_size": "zil",
    "set_output": "vp",
    "swiglu_oai": "ppppff",
    "swiglu_split": "pppp",
    "view_2d": "pppllzz",
}


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("sizes", c_int64 * 3),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


class _Api:
    """`api.x` is `ggml_x`."""

    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))
        self.init = ctypes.CFUNCTYPE(c_void_p, _InitParams)(("ggml_init", library))
        for name, letters in _SIGNATURES.items():
            prototype = ctypes.CFUNCTYPE(*(_LETTERS[letter] for letter in letters))
            setattr(self, name, prototype((f"ggml_{name}", library)))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


class _Context:
    """A ggml context and its tensors' memory, which are freed with this object."""

    def __init__(self, api: _Api) -> None:
        self.api, self.handle = api, api.init(_InitParams(_CONTEXT_BYTES, None, True))
        self._values: list[tuple[int, Tensor]] = []
        self.own(self.handle, api.free)

    def own(self, handle: int | None, free: Callable[[int], None]) -> int:
        if not handle:
            raise MemoryError("ggml could not allocate memory")
        weakref.finalize(self, free, handle)
        return handle

    def op(self, name: str, *arguments: object) -> int:
        return getattr(self.api, name)(self.handle, *arguments)

    def tensor(self, kind: int, values: Tensor, width: int = 0) -> int:
        """`values` has up to three axes. For a quantized type it holds bytes, and `width` weights a row."""
        *_, depth, height, last = 1, 1, *values.shape
        tensor = self.op("new_tensor_3d", kind, width or last, height, depth)
        self._values.append((tensor, values.contiguous()))
        return tensor

    def allocate(self, buffer_type: int) -> None:
        self.own(self.op("backend_alloc_ctx_tensors_from_buft", buffer_type), self.api.backend_buffer_free)

    def upload(self) -> None:
        while self._values:
            tensor, values = self._values.pop()
            self.api.backend_tensor_set(tensor, values.data_ptr(), 0, values.nbytes)


class Ggml:
    """A `Peer`: each ggml type of the scheme's width, in each weight layout that this CPU has for it."""

    def __init__(self, folder: Path) -> None:
        path = next(iter(sorted(folder.rglob("libggml-cpu.so*"))), None)
        if path is None:
            raise QmoeError(f"found no libggml-cpu.so under {folder}; build llama.cpp with shared libraries")
        try:
            self._api = api = _Api(path.resolve())
        except AttributeError as error:
            raise QmoeError(f"{path} is too old or too new a ggml: {error}") from error
        if torch.backends.cpu.get_cpu_capability().startswith("AVX") and not api.cpu_has_avx2():
            raise QmoeError(f"{path} was not compiled for this CPU; build it with -DGGML_NATIVE=ON")
        api.log_set(_IGNORE_LOG, None)
        self._backend, self._plain = api.backend_cpu_init(), api.backend_cpu_buffer_type()
        self._layouts = {"": self._plain}
        address = api.backend_reg_get_proc_address(api.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
        list_extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)
        for extra in takewhile(bool, list_extras(api.backend_get_device(self._backend))):
            self._layouts[" " + api.backend_buft_name(extra).decode().removeprefix("CPU_").lower()] = extra

    def __call__(self, layer: Layer, scheme: Scheme) -> Iterator[Contender]:
        shape = layer.shape
        if layer.device.type != "cpu" or shape.activation not in (SWIGLU, CLAMPED_SWIGLU):
            return
        for name in _BY_SCHEME.get(scheme) or _BY_BITS.get(scheme.bits, []):
            kind = _TYPES[name]
            block = self._api.blck_size(kind)
            if shape.hidden % block or shape.intermediate % block:
                continue
            (gate_up, real_gate_up), (down, real_down) = (
                self._quantize(kind, weight) for weight in (layer.gate_up, layer.down)
            )
            nbytes = shape.experts * (gate_up[0].nbytes + down[0].nbytes)
            for suffix, layout in self._layouts.items():
                if self._holds(layout, kind, down[:2], shape.intermediate):
                    load = partial(self._load, layer, kind, layout, gate_up, down)
                    yield Contender(
                        f"ggml {name}{suffix}", real_gate_up, real_down, load, nbytes, capturable=False
                    )

    def _quantize(self, kind: int, weight: Tensor) -> tuple[Tensor, Tensor]:
        """ggml's blocks, and the values that they stand for."""
        api, real = self._api, weight.float()
        experts, rows, width = real.shape
        blocks = torch.empty(experts, rows, api.row_size(kind, width), dtype=torch.uint8)
        api.quantize_chunk(kind, real.data_ptr(), blocks.data_ptr(), 0, experts * rows, width, None)
        traits = _TypeTraits.from_address(api.get_type_traits(kind))
        traits.to_float(blocks.data_ptr(), real.data_ptr(), real.numel())
        return blocks, real

    def _holds(self, layout: int, kind: int, blocks: Tensor, width: int) -> bool:
        context = _Context(self._api)
        weight = context.tensor(kind, blocks, width)
        context.allocate(layout)
        x, ids = context.tensor(_F32, torch.empty(width)), context.tensor(_I32, torch.empty(1))
        return self._api.backend_supports_op(self._backend, context.op("mul_mat_id", weight, x, ids))

    def _load(
        self, layer: Layer, kind: int, layout: int, gate_up: Tensor, down: Tensor
    ) -> Callable[[Batch], Call]:
        shape, weights, biases = layer.shape, _Context(self._api), _Context(self._api)
        widths = shape.hidden, shape.hidden, shape.intermediate
        matrices = [
            weights.tensor(kind, blocks[layer.source], width)
            for blocks, width in zip((*gate_up.chunk(2, 1), down), widths, strict=True)
        ]
        weights.allocate(layout)
        weights.upload()
        vectors = []
        if layer.gate_up_bias is not None and layer.down_bias is not None:
            parts = *layer.gate_up_bias.chunk(2, 1), layer.down_bias
            vectors = [biases.tensor(_F32, part.float()) for part in parts]
            biases.allocate(self._plain)
            biases.upload()
        return partial(self._ready, layer, matrices, vectors, (weights, biases))

    def _ready(
        self, layer: Layer, matrices: list[int], biases: list[int], owners: object, batch: Batch
    ) -> Call:
        """The graph that llama.cpp builds for an MoE layer, from the router's choice onward."""
        api, shape, tokens = self._api, layer.shape, len(batch.x)
        context = _Context(api)
        x = context.tensor(_F32, batch.x.float()[:, None])
        ids = context.tensor(_I32, batch.index)
        shares = context.tensor(_F32, batch.weights[..., None])
        context.allocate(self._plain)
        context.upload()

        def project(which: int, rows: int) -> int:
            result = context.op("mul_mat_id", matrices[which], rows, ids)
            return context.op("add_id", result, biases[which], ids) if biases else result

        if shape.weight_on_input:
            x = context.op("mul", x, shares)
        gate, up = project(0, x), project(1, x)
        if shape.activation == SWIGLU:
            results = project(2, context.op("swiglu_split", gate, up))
        else:
            activation = shape.activation
            results = project(2, context.op("swiglu_oai", gate, up, activation.alpha, activation.limit))
        if not shape.weight_on_input:
            results = context.op("mul", results, shares)
        row = shape.hidden * 4
        total, *others = (
            context.op("view_2d", results, shape.hidden, tokens, shape.top_k * row, slot * row)
            for slot in range(shape.top_k)
        )
        for other in others:
            total = context.op("add", total, other)
        api.set_output(total)
        graph = context.op("new_graph")
        api.build_forward_expand(graph, total)
        if not api.gallocr_alloc_graph(context.own(api.gallocr_new(self._plain), api.gallocr_free), graph):
            raise MemoryError("ggml could not allocate memory")
        api.backend_cpu_set_n_threads(self._backend, torch.get_num_threads())
        memory = (c_float * (tokens * shape.hidden)).from_address(api.get_data(total))
        memory.owners = context, owners  # type: ignore[attr-defined]
        out = torch.frombuffer(memory, dtype=torch.float32).view(tokens, shape.hidden)

        def call() -> Tensor:
            api.backend_graph_compute(self._backend, graph)
            return out

        return call
