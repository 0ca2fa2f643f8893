"""Intel's AutoRound. Its tensors are those of another dialect, which each module's settings choose."""

import json
import re
from functools import partial
from itertools import chain

from pydantic import BaseModel

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.dialects.awq import Awq
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.dialects.compressed_tensors import CompressedTensors
from qmoe_plugin.checkpoint.dialects.fp8 import Fp8
from qmoe_plugin.checkpoint.dialects.gptq import Gptq
from qmoe_plugin.checkpoint.dialects.settings import (
    BlockSize,
    GroupSize,
    compile_pattern,
    first_fit,
    parse_settings,
    refuse_unsupported,
)
from qmoe_plugin.checkpoint.matrix import StoredMatrix
from qmoe_plugin.checkpoint.modules import Module

_FLOAT_BITS = 16
_MICROSCALED = re.compile(r"(mx|nv)_fp(4|8|8e4m3)?(_rceil|_with_static_gs)?")


class _Scheme(BaseModel):
    bits: int
    group_size: GroupSize | tuple[BlockSize, BlockSize] = -1
    sym: bool = True
    data_type: str = "int"
    act_bits: int = _FLOAT_BITS
    act_data_type: str = ""
    act_dynamic: bool = True


class _Settings(BaseModel):
    packing_format: str | None = None
    backend: str | None = None  # The same, before version 0.5.
    extra_config: dict[str, Config] | None = None


class _DenseGptq(Gptq):
    dense = True


def _integers(scheme: _Scheme, packing: str) -> Dialect:
    settings = {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.sym}
    if "awq" in packing:
        return Awq(settings, {})
    if "marlin" in packing:
        raise QmoeError(f"AutoRound's packing {packing!r} is not supported")
    one_less = "gptq" in packing and "gptqmodel" not in packing
    return _DenseGptq(settings | {"format": "gptq" if one_less else "gptq_v2"}, {})


def _microscaled(scheme: _Scheme) -> Dialect:
    def arguments(bits: int, kind: str) -> Config | None:
        if bits >= _FLOAT_BITS or not _MICROSCALED.fullmatch(kind):
            return None
        size = 32 if kind.startswith("mx") else 16
        return {"num_bits": bits, "type": "float", "group_size": size, "scale_dtype": "uint8"}

    inputs = arguments(scheme.act_bits, scheme.act_data_type or scheme.data_type)
    group = {"weights": arguments(scheme.bits, scheme.data_type), "input_activations": inputs}
    return CompressedTensors({"config_groups": {scheme.data_type: group}}, {})


def _reader(scheme: _Scheme, packing: str) -> Dialect:
    if re.fullmatch(r"(rtn_)?int(_a?sym)?", scheme.data_type):
        return _integers(scheme, packing)
    if _MICROSCALED.fullmatch(scheme.data_type):
        return _microscaled(scheme)
    if scheme.bits == 8 and re.fullmatch(r"fp8?(_sym|_e4m3)?", scheme.data_type):
        activations = "none" if scheme.act_bits > 8 else "dynamic" if scheme.act_dynamic else "static"
        block = scheme.group_size if isinstance(scheme.group_size, tuple) else None
        return Fp8({"activation_scheme": activations, "weight_block_size": block}, {})
    raise QmoeError(f"AutoRound's {scheme.bits}-bit `data_type` {scheme.data_type!r} is not supported")


class AutoRound(Dialect):
    name = "auto-round"

    def __init__(self, settings: Config, config: Config) -> None:
        parsed = parse_settings(_Settings, settings)
        packing = parsed.packing_format or parsed.backend or "auto_round:auto_gptq"
        usual = {key: value for key, value in settings.items() if key in _Scheme.model_fields}
        self._readers: dict[str, Dialect] = {}

        def reader(entry: Config) -> Dialect | None:
            refuse_unsupported(entry)
            merged = {
                key: value for part in (usual, entry) for key, value in part.items() if value is not None
            }
            if (key := json.dumps(merged)) not in self._readers:
                if (scheme := parse_settings(_Scheme, merged)).bits >= _FLOAT_BITS:
                    return None
                self._readers[key] = _reader(scheme, packing)
            return self._readers[key]

        self._default = reader({})
        # Entries for float modules are left out, as the tensors say which those are.
        entries = {key: found for key, x in (parsed.extra_config or {}).items() if (found := reader(x))}
        self._named = entries
        self._patterns = [
            (compile_pattern(key), x) for key, x in entries.items() if re.search(r"[^\w.]", key)
        ]

    def quantized(self, module: Module) -> StoredMatrix:
        """Entries name modules as they were in memory, so any that fits the tensors is the last resort."""
        parts = module.name.split(".")
        above = (self._named.get(".".join(parts[:end])) for end in range(len(parts) - 1, 0, -1))
        matching = (reader for pattern, reader in self._patterns if pattern.search(module.name))
        ranked = chain(
            [self._named.get(module.name)], matching, above, [self._default], self._readers.values()
        )
        if not self._readers:
            raise QmoeError(f"{module.name} is quantized, but the config gives every module 16 bits")
        return first_fit(partial(reader.quantized, module) for reader in ranked if reader)
