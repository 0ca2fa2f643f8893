"""What a weight matrix is for, judged by its name. The rules hold across model families."""

import re
from enum import Enum


class Role(Enum):
    PROJECTION = "projection"  # of attention, an MLP or the experts
    EMBEDDING = "embedding"  # the token embedding or the output head
    ROUTER = "router"  # also the gate of a shared expert
    OTHER = "other"  # not a linear layer of the language model, or too small and delicate to gain from


_RULES = {
    Role.OTHER: r"""
        \w*norm\w* | ln(_\w+)? | \w*conv\w* | \w*bias\w*
        | wpe | \w*pos(ition\w*)?_emb\w* | embed_positions | token_type_embeddings
        | visual | vision\w* | audio\w* | multi_?modal\w* | (pre_)?mm_projector
        | patch_merger | embed_(vision|audio)
        | eh_proj | weights_proj | dt_proj | in_proj_(a|b|ba)
    """,
    Role.ROUTER: r"router | gate | \w*expert_gate",
    Role.EMBEDDING: r"embed_tokens\w* | (tok_|word_)?embeddings? | embed(_in|_out)? | wte | (lm_)?head",
}
_COMPILED = {role: re.compile(rule, re.VERBOSE) for role, rule in _RULES.items()}


def role_of(module: str) -> Role:
    """The first rule that matches a whole component of the dotted name."""
    parts = module.split(".")
    for role, rule in _COMPILED.items():
        if any(rule.fullmatch(part) for part in parts):
            return role
    return Role.PROJECTION


def is_head(module: str) -> bool:
    """Whether a name belongs to the output head, as opposed to the token embedding or anything else."""
    return role_of(module) is Role.EMBEDDING and not {"lm_head", "head", "embed_out"}.isdisjoint(
        module.split(".")
    )
