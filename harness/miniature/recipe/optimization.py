"""The optimizers and the training loop shared by all stages of the recipe."""

import time
from collections.abc import Callable, Iterable

import torch

# Emulated bfloat16 is a hundred times slower than float32.
HAS_BFLOAT16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()


def autocast_if_supported() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=HAS_BFLOAT16)


class MuonPrecision(torch.overrides.TorchFunctionMode):
    """Makes Muon orthogonalize in float32 on a CPU without bfloat16 support. Muon has no option for this."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if kwargs.get("dtype") is torch.bfloat16 and not HAS_BFLOAT16:
            kwargs = kwargs | {"dtype": torch.float32}
        return function(*args, **kwargs)


def initialize_weights[Network: torch.nn.Module](network: Network) -> Network:
    """Initialize the layers of `network`. ComfyUI's layers skip initialization, since they expect a checkpoint."""
    for layer in network.modules():
        for layer_type in (torch.nn.Linear, torch.nn.Conv2d, torch.nn.GroupNorm, torch.nn.LayerNorm):
            if isinstance(layer, layer_type):
                layer_type.reset_parameters(layer)  # type: ignore[arg-type]  # mypy cannot pair the two
    return network.requires_grad_(True)


def optimize_parameters(
    parameters: Iterable[torch.Tensor],
    compute_loss: Callable[[int], torch.Tensor],
    steps: int,
    learning_rate: float,
    format_report: Callable[[], str] = lambda: "",
) -> None:
    """Minimize `compute_loss(step)` with Muon on the hidden weights and AdamW on the other parameters.

    `learning_rate` warms up over 100 steps, and decays linearly to zero over the last 60% of `steps`.
    """
    parameters = list(parameters)
    hidden_weights = [p for p in parameters if p.ndim > 1 and min(p.shape[:2]) >= 32]
    other_parameters = [p for p in parameters if not any(p is weight for weight in hidden_weights)]
    matrices = [p.detach().flatten(1) for p in hidden_weights]  # Muon takes matrices; these share the kernels' memory
    optimizers = [
        torch.optim.Muon(matrices, learning_rate, weight_decay=0.02, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(other_parameters, learning_rate, betas=(0.9, 0.99), weight_decay=0, fused=True),
    ]
    start_time, losses = time.monotonic(), []
    for step in range(steps):
        with autocast_if_supported():
            loss = compute_loss(step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        for matrix, parameter in zip(matrices, hidden_weights, strict=True):
            matrix.grad = None if parameter.grad is None else parameter.grad.flatten(1)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / 100, 1, (steps - step) / (0.6 * steps))
            with MuonPrecision():
                optimizer.step()
        for parameter in parameters:
            parameter.grad = None
        losses.append(loss.item())
        if (step + 1) % 250 == 0:
            seconds = time.monotonic() - start_time
            print(
                f"step {step + 1}/{steps}  {seconds:.0f} s  loss {sum(losses[-250:]) / 250:.4f}  {format_report()}",
                flush=True,
            )
