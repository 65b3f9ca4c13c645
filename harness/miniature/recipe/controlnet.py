"""Stage 4: train a ControlNet to generate the solid shown in its hint. Its trunk is the frozen U-Net encoder."""

import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

from ..examples import Example, make_controlnet_case
from ..networks import build_control_network
from .denoiser import add_noise, compute_velocity_loss
from .latent_dataset import encode_examples
from .optimization import initialize_weights, optimize_parameters
from .text import TASK_PLACEHOLDER, TextEncoder

TRAINABLE_PREFIXES = ("input_hint_block.", "zero_convs.", "middle_block_out.", "input_blocks.0.")


def train_controlnet(
    autoencoder: AutoencoderKL, unet: UNetModel, text_encoder: TextEncoder, steps: int = 400, example_count: int = 1600
) -> dict[str, torch.Tensor]:
    hints = torch.zeros(example_count, 3, 128, 256, dtype=torch.bfloat16)

    def make_example(seed: int) -> Example:
        target, mask, reference, hint = make_controlnet_case(seed)
        hints[seed, ..., 128:] = hint.movedim(-1, 0)
        return torch.cat([reference, target], 1), torch.cat([0 * mask, mask], 1), "", True

    dataset = encode_examples(autoencoder, make_example, example_count)
    network = initialize_weights(build_control_network())
    trunk = unet.requires_grad_(False).state_dict()
    trunk["input_blocks.0.0.weight"] = trunk["input_blocks.0.0.weight"][:, :4]
    network.load_state_dict(trunk, strict=False)
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(name.startswith(TRAINABLE_PREFIXES))
        if name.startswith(("zero_convs.", "middle_block_out.")):
            torch.nn.init.zeros_(parameter)
        elif name.startswith("input_hint_block.") and parameter.ndim > 1:
            torch.nn.init.kaiming_normal_(parameter)
    prompts = text_encoder([TASK_PLACEHOLDER, ""]).detach().repeat(4, 1, 1)

    def compute_loss(step: int) -> torch.Tensor:
        indices = torch.randint(example_count, (len(prompts),))
        conditions = dataset["conditions"][indices].float()
        noisy, timesteps, velocity = add_noise(dataset["latents"][indices].float())
        residuals = network(noisy, hints[indices].float(), timesteps, prompts)
        # ComfyUI adds residuals in place, which autograd cannot differentiate; this hook adds the same values.
        skips, middle = residuals["output"], residuals["middle"]

        def add_residuals(
            hidden: torch.Tensor, skip: torch.Tensor, options: object
        ) -> tuple[torch.Tensor, torch.Tensor]:
            return hidden + middle.pop() if middle else hidden, skip + skips.pop()

        options = {"patches": {"output_block_patch": [add_residuals]}}
        predicted = unet(torch.cat([noisy, conditions], 1), timesteps, prompts, transformer_options=options)
        return compute_velocity_loss(predicted, velocity, conditions)

    optimize_parameters(
        [parameter for parameter in network.parameters() if parameter.requires_grad],
        compute_loss,
        steps,
        learning_rate=2e-3,
    )
    return {name: value for name, value in network.state_dict().items() if name.startswith(TRAINABLE_PREFIXES)}
