"""`expert_memory`, and what a model that is larger than its device gets without it."""

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import Checkpoint
from qmoe_plugin.checkpoint.unused import is_unused
from qmoe_plugin.evaluate.footprint import footprint_of
from qmoe_plugin.evaluate.room import KvCache, room_for_experts
from qmoe_plugin.loading.builder import Builder
from qmoe_plugin.loading.offload import Offload, Wish, plan_offload
from qmoe_plugin.sizes import megabytes

_OPTION = 'expert_memory="SIZE"'


def choose_offload(checkpoint: Checkpoint, builder: Builder, budget: int | None) -> Offload | None:
    layers = [
        builder.share(x) for name, x in checkpoint.experts.items() if not is_unused(name, checkpoint.config)
    ]
    if not layers or builder.device.type == "meta":
        return None
    # Experts that stay in float are transformers' own.
    shares = [share for share in layers if builder.quantizes(share.stored)]
    floats = sum(builder.share_bytes(share) for share in layers if not builder.quantizes(share.stored))
    rest = sum(
        builder.weight_bytes(x)
        for name, x in checkpoint.weights.items()
        if not is_unused(name, checkpoint.config)
    )
    kv = KvCache.of(footprint_of(checkpoint).kv_bytes_per_token)
    room = room_for_experts(builder.device, rest + floats, kv)
    if floats and (
        room.most + kv.least < 0 and builder.device.type == "cpu" if budget is None else floats > budget
    ):
        raise QmoeError(
            f"{megabytes(floats)} of experts stay in float, which is more than there is room for. Only "
            f"quantized experts can be offloaded, so give a recipe as well as {_OPTION}"
        )
    return plan_offload(checkpoint, builder, shares, Wish(_OPTION, budget and budget - floats), room)
