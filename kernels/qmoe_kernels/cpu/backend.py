"""The CPU back end."""

from qmoe_kernels.cpu import layout, ops
from qmoe_kernels.protocol.backend import Backend


class Cpu(Backend):
    name = "cpu"
    describe = staticmethod(layout.describe)
    pack = staticmethod(layout.pack)
    unpack = staticmethod(layout.unpack)
    embedding = staticmethod(ops.embedding)
    project = staticmethod(ops.matmul)
    project_groups = staticmethod(ops.grouped_matmul)
    fused_moe = staticmethod(ops.fused_moe)


BACKEND = Cpu()
