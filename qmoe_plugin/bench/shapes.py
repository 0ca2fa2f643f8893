"""The MoE layers of real models."""

from dataclasses import dataclass

from qmoe_kernels import CLAMPED_SWIGLU, SWIGLU, Activation, Nonlinearity, QmoeError


@dataclass(frozen=True)
class LayerShape:
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: Activation = SWIGLU
    biased: bool = False
    weight_on_input: bool = False

    @property
    def projected(self) -> int:
        """The rows of gate and up together."""
        return self.intermediate * (2 if self.activation.gated else 1)

    @property
    def expert_weights(self) -> int:
        return self.hidden * (self.projected + self.intermediate)

    def flops(self, tokens: int) -> int:
        return 2 * tokens * self.top_k * self.expert_weights


SHAPES = {
    shape.name: shape
    for shape in (
        LayerShape("granite", 32, 8, 1024, 512),
        LayerShape("qwen3-30b", 128, 8, 2048, 768),
        LayerShape("qwen3-235b", 128, 8, 4096, 1536),
        LayerShape("qwen3-next", 512, 10, 2048, 512),
        LayerShape("deepseek-v3", 256, 8, 7168, 2048),
        LayerShape("mixtral", 8, 2, 4096, 14336),
        LayerShape("glm-4.5-air", 128, 8, 4096, 1408),
        LayerShape("gpt-oss", 32, 4, 2880, 2880, CLAMPED_SWIGLU, biased=True),
        LayerShape("llama4-scout", 16, 1, 5120, 8192, weight_on_input=True),
        LayerShape("nemotron3-nano", 128, 6, 2688, 1856, Activation(Nonlinearity.RELU2, gated=False)),
    )
}


def get_shape(name: str) -> LayerShape:
    """A model's layer by name, or a SwiGLU layer written as `experts,top_k,hidden,intermediate`."""
    if name in SHAPES:
        return SHAPES[name]
    sizes = [int(size) if size.isdecimal() else 0 for size in name.split(",")]
    if len(sizes) != 4 or min(sizes) < 1 or sizes[1] > sizes[0]:
        raise QmoeError(
            f"unknown shape {name!r}; use {', '.join(SHAPES)}, or experts,top_k,hidden,intermediate "
            "as in 32,8,1024,512"
        )
    experts, top_k, hidden, intermediate = sizes
    return LayerShape(name, experts, top_k, hidden, intermediate)
