"""How far quantized models' predictions are from a base model's, on the same text."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from rich.progress import Progress
from torch import Tensor, nn

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import Checkpoint, open_checkpoint
from qmoe_plugin.evaluate.running import checked_device, matrix_count, step
from qmoe_plugin.evaluate.streamed import Inputs, StreamedModel
from qmoe_plugin.evaluate.text import EVALUATION_SAMPLE, check_tokens, read_windows

EVALUATION_TOKENS = 8192

_BATCH_TOKENS = 2560
_LAYER_TOKENS = 256
_EXPERT_TOKENS = 16


@dataclass
class Quality:
    """One model's figures. The base is the first, compared with itself.

    Attributes:
        kl_divergence: KL(base || model) of the next token, in nats, averaged over positions.
        router_agreement: the share of the base's chosen experts that the model chooses too.
        layer_errors: the relative error of the hidden state after each layer, for the median token.
        expert_errors: by layer, each expert's relative error on inputs that the base routed to it. None
            where it routed none.
    """

    model: str
    format: str
    nbytes: int
    bits_per_weight: float
    kl_divergence: float
    top1_agreement: float
    perplexity: float
    router_agreement: float | None
    layer_errors: list[float]
    expert_errors: list[list[float | None]] | None = None


@dataclass
class Comparison:
    """`text` names what the models were run on, and `tokens` counts the predictions."""

    text: str
    tokens: int
    models: list[Quality] = field(default_factory=list)


class _Observed(StreamedModel):
    """Keeps what the last pass routed, and a sample of each layer's outputs."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, advance: Callable[[int], object]
    ) -> None:
        super().__init__(checkpoint, device, advance)
        self.choices: list[Tensor] = []
        self.states: list[Tensor] = []
        self.expert_inputs: dict[str, list[Tensor]] | None = None
        self.sums: dict[str, float] = defaultdict(float)
        self.layer_errors: list[Tensor] = []
        for layer in self.layers:
            layer.register_forward_hook(self._keep_states)

    def _keep_states(self, layer: nn.Module, inputs: object, outputs: Tensor | tuple[Tensor, ...]) -> None:
        states = (outputs[0] if isinstance(outputs, tuple) else outputs).flatten(0, 1)
        self.states.append(states[:: math.ceil(len(states) / _LAYER_TOKENS)].flatten(1).clone())

    def on_routing(self, name: str, hidden: Tensor, top_k_index: Tensor) -> None:
        self.choices.append(top_k_index)
        if self.expert_inputs is not None and name not in self.expert_inputs:
            numbers = range(len(self.routed[name].stored.down.weights))
            routed = [(top_k_index == number).any(1).nonzero()[:, 0] for number in numbers]
            self.expert_inputs[name] = [hidden[at[:: len(at) // _EXPERT_TOKENS + 1]] for at in routed]

    def predict(self, ids: Tensor) -> Tensor:
        """Logits for the token after each but the last."""
        self.choices, self.states = [], []
        return self.logits(ids[:, :-1]).flatten(0, 1)

    def score(self, logits: Tensor, base: "_Observed", base_logits: Tensor, targets: Tensor) -> None:
        for ours, theirs, wanted in zip(*(x.split(128) for x in (logits, base_logits, targets)), strict=True):
            ours, theirs = ours.log_softmax(-1), theirs.log_softmax(-1)
            self.sums["kl"] += float((theirs.exp() * (theirs - ours)).sum())
            self.sums["top1"] += int((ours.argmax(-1) == theirs.argmax(-1)).sum())
            self.sums["surprise"] -= float(ours.gather(1, wanted[:, None].to(ours.device)).sum())
        for ours, theirs in zip(self.choices, base.choices, strict=True):
            self.sums["same routes"] += int((theirs[:, :, None] == ours[:, None]).any(-1).sum())
            self.sums["routes"] += theirs.numel()
        errors = [(a - b).norm(dim=1) / b.norm(dim=1) for a, b in zip(self.states, base.states, strict=True)]
        self.layer_errors.append(torch.stack(errors) if errors else torch.empty(0, 1))


def _expert_errors(base: _Observed, others: Sequence[_Observed]) -> list[list[list[float | None]]]:
    """By model, layer and expert."""
    errors: list[list[list[float | None]]] = [[] for _ in others]
    for name, samples in (base.expert_inputs or {}).items():
        position = list(base.routed).index(name)
        expected = base.routed[name].experts(inputs := dict(enumerate(map(Inputs, samples))))
        for table, model in zip(errors, others, strict=True):
            found = list(model.routed.values())[position].experts(inputs)
            table.append(
                [
                    float((a - b).norm() / b.norm()) if b.any() else None
                    for a, b in zip(found, expected, strict=True)
                ]
            )
    return errors


def _check_alike(names: Sequence[str], models: Sequence[_Observed]) -> None:
    def outline(model: _Observed) -> dict[str, object]:
        config = model.model.config.get_text_config()
        sizes = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_experts_per_tok")
        experts = [len(layer.stored.down.weights) for layer in model.routed.values()]
        return {key: getattr(config, key, None) for key in sizes} | {"number of experts": experts}

    for name, model in zip(names, models, strict=True):
        for key, wanted in outline(models[0]).items():
            if (found := outline(model)[key]) != wanted:
                raise QmoeError(
                    f"{name} is not the model that {names[0]} is: its {key} is {found}, not {wanted}"
                )


def _quality(name: str, checkpoint: Checkpoint, model: _Observed, count: int) -> Quality:
    nbytes, sums = checkpoint.nbytes, model.sums
    if not math.isfinite(sums["kl"] + sums["surprise"]):
        raise QmoeError(f"{name} gives logits that are not finite")
    return Quality(
        name,
        checkpoint.dialect,
        nbytes,
        8 * nbytes / checkpoint.parameter_count,
        max(0.0, sums["kl"] / count),
        sums["top1"] / count,
        math.exp(min(sums["surprise"] / count, 700)),
        sums["same routes"] / sums["routes"] if sums["routes"] else None,
        torch.cat(model.layer_errors, 1).nan_to_num().median(1).values.tolist(),
    )


@torch.no_grad()
def compare(
    base: str | Path,
    quantized: Sequence[str | Path],
    text: Path | None = None,
    *,
    tokens: int = EVALUATION_TOKENS,
    by_expert: bool = False,
    device: str = "cpu",
    progress: Progress | None = None,
) -> Comparison:
    """Run each model in float32 on its dequantized weights, with activations in float."""
    check_tokens(tokens)
    place, names = checked_device(device), [str(model) for model in (base, *quantized)]
    checkpoints = [open_checkpoint(model) for model in (base, *quantized)]
    windows = read_windows(text or EVALUATION_SAMPLE, checkpoints[0], tokens)
    batches = windows.ids.split(max(1, _BATCH_TOKENS // windows.ids.shape[1]))
    total = (len(batches) + by_expert) * sum(map(matrix_count, checkpoints))
    with step(progress, "Comparing", total) as advance:
        first, *others = models = [_Observed(checkpoint, place, advance) for checkpoint in checkpoints]
        _check_alike(names, models)
        first.expert_inputs = {} if by_expert else None
        for ids in batches:
            expected = first.predict(ids)
            for model in models:
                model.score(
                    expected if model is first else model.predict(ids), first, expected, ids[:, 1:].flatten()
                )
            del expected
        tables = _expert_errors(first, others)
    count = windows.ids[:, 1:].numel()
    label = str(text or f"the built-in sample{', as bytes for want of a tokenizer' * windows.as_bytes}")
    results = [_quality(*each, count) for each in zip(names, checkpoints, models, strict=True)]
    for result, table in zip(results[1:], tables, strict=True):
        result.expert_errors = table if by_expert else None
    return Comparison(label, count, results)
