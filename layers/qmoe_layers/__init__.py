"""Quantized drop-ins for `nn.Linear`, `nn.Embedding` and transformers' experts."""

from qmoe_layers.checking import check_model
from qmoe_layers.embedding import QuantEmbedding
from qmoe_layers.experts import ExpertBank, QuantExperts
from qmoe_layers.linear import QuantLinear
from qmoe_layers.weight import WeightModule

__all__ = ["ExpertBank", "QuantEmbedding", "QuantExperts", "QuantLinear", "WeightModule", "check_model"]
