"""`quant_method: mxfp4`, the format of gpt-oss."""

import torch

from qmoe_kernels.schemes import MXFP4
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.dialects.minifloat import minifloat_matrix
from qmoe_plugin.checkpoint.matrix import StoredMatrix
from qmoe_plugin.checkpoint.modules import Module, expect


class GptOss(Dialect):
    name = "mxfp4"

    def quantized(self, module: Module) -> StoredMatrix:
        blocks = expect(
            module.require("blocks"), (torch.uint8,), (None, None, MXFP4.row_bytes(MXFP4.block_k))
        )
        codes = blocks.view(lambda layout: layout.flatten(1))
        return minifloat_matrix(module.name, MXFP4, codes, module.require("scales"))
