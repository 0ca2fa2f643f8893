"""Float weights -> `QuantizedTensor`."""

from qmoe_kernels.quantizers.driver import quantize, quantize_together
from qmoe_kernels.quantizers.feedback import InputMoments
from qmoe_kernels.quantizers.search import guess_importance

__all__ = ["InputMoments", "guess_importance", "quantize", "quantize_together"]
