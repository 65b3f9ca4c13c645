"""Training LeftRefill's tokens, optionally with a pose network and a U-Net adapter."""

import gc
import logging
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import comfy.model_management
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE

from ...embeddings.encoding import get_embedding_dims
from ...embeddings.files import TOKEN_FORMAT
from ...embeddings.lora import LORA_NAME_KEY, LORA_SIGNATURE_KEY, iter_signature_values
from ...embeddings.poses import MAX_POSE_DELTA_KEY, PANEL_SIZE_KEY
from ...families.compatibility import check_checkpoint
from ...families.family import UNET, count_self_attention_layers, detect_family
from ...families.support import get_wrapping_hint
from ...imaging.core.batches import split_range
from ...storage import FileFormat, TensorDict, reserve_filename
from ..cancellation import poll_interrupt_flag
from ..dataset_index import format_report_lines
from ..fingerprint import hash_checkpoint, hash_model_patches, hash_values
from ..loop import TrainingRun, can_resume, fork_seeded_rng, gather_shards, get_rank, get_shard, get_world_size
from ..trainable_copies import copy_submodule, copy_vae, enable_gradient_checkpointing
from .adapters import ADAPTERS, UNET_KEY, FullFinetuneAdapter, IdentityAdapter
from .denoising import DenoisingObjective
from .migration import compute_legacy_fingerprint
from .prompts import LearnedPrompt, TextEncoders
from .scenes import Scene
from .tasks import NOVEL_VIEWS, TASK_DESCRIPTIONS, CanvasExample, SceneDataset

LORA_FORMAT = FileFormat("LoRA", "easel_lora_version", 1)
PANEL_PIXELS_PER_PASS = 512**2  # a larger batch uses gradient accumulation, so it needs no more memory
GRADIENT_CHECKPOINTING_THRESHOLD_BYTES = 2**28
READER_THREAD_COUNT = 4
SUPPORTED_ENCODER_NAMES = {"clip_l", "clip_g", "clip_h"}


@dataclass(frozen=True, eq=False)
class RefillTrainingConfig:
    """The inputs of Train LeftRefill, by socket name, with the authors' defaults. `batch` is per process."""

    model: ModelPatcher
    clip: CLIP
    vae: VAE
    scenes: SceneDataset
    description: str = ""
    train: str = "tokens"
    steps: int = 6000
    batch: int = 16
    learning_rate: float = 3e-5
    seed: int = 0

    def __post_init__(self) -> None:
        if not all(value > 0 for value in (self.steps, self.batch, self.learning_rate)):
            raise ValueError(
                f"`steps`={self.steps}, `batch`={self.batch} and `learning_rate`={self.learning_rate} "
                "must all be greater than 0."
            )
        if self.scenes.task == NOVEL_VIEWS and ADAPTERS[self.train] is IdentityAdapter:
            raise ValueError(
                f"`train` is `{self.train}`, and a frozen U-Net cannot learn novel views. "
                "Set it to `tokens and LoRA` or `tokens and U-Net`."
            )

    @property
    def global_batch_size(self) -> int:
        return self.batch * get_world_size()

    def get_checkpoint_filename(self, dataset_fingerprint: str | None) -> str:
        model_digests = hash_checkpoint(self.model, self.clip, self.vae)
        # Training calls the U-Net directly, so sampler patches such as PAG have no effect on it.
        patch_digests = hash_model_patches(self.model, include_sampling_patches=False)
        settings = self.description, self.train, self.steps, self.global_batch_size, self.learning_rate, self.seed
        return f"leftrefill-{hash_values(model_digests, dataset_fingerprint, settings, *patch_digests)}.safetensors"


@dataclass(frozen=True, eq=False)
class RefillTrainingResult:
    tokens: TensorDict
    lora: TensorDict
    panel_size: int
    losses: list[float]
    report: str

    def save_files(self, name: str, token_directory: Path, lora_directory: Path) -> list[Path]:
        """Save the tokens and any LoRA under one unused filename, both or neither, and return their paths."""
        tokens, metadata = self.tokens, {PANEL_SIZE_KEY: str(self.panel_size)}
        with reserve_filename(name, token_directory, lora_directory) as filename:
            try:
                if self.lora:
                    LORA_FORMAT.write(lora_directory / filename, self.lora)
                    signature = next(iter_signature_values(self.lora[max(self.lora)]))
                    tokens = {**tokens, LORA_SIGNATURE_KEY: torch.as_tensor(signature).clone()}
                    metadata = {**metadata, LORA_NAME_KEY: filename}
                TOKEN_FORMAT.write(token_directory / filename, tokens, **metadata)
            except BaseException:
                (lora_directory / filename).unlink(missing_ok=True)
                raise
        return [token_directory / filename, lora_directory / filename][: 1 + bool(self.lora)]


def train_refill(config: RefillTrainingConfig, runs_directory: Path) -> RefillTrainingResult:
    """Validate the models and the dataset, then train. The same `config` resumes from `runs_directory`."""
    check_models(config)
    dataset = config.scenes
    with ThreadPoolExecutor(READER_THREAD_COUNT) as executor:
        digests, pose_differences, orders = zip(*map_scenes(dataset.summarize_scene, dataset, executor), strict=True)
        warnings = (("ordered by the alphabet alone; number them if that is wrong", names) for names in orders if names)
        report = "\n".join([*dataset.listing[1], *format_report_lines("Check", warnings)])
        if get_rank() == 0:
            logging.info(report)
        checkpoint_path = runs_directory / config.get_checkpoint_filename(
            hash_values(dataset.task, dataset.views, dataset.panel_size, *digests)
        )
        if any(gather_shards([not can_resume(checkpoint_path)])):  # a collective, so all ranks take the same branch
            map_scenes(dataset.validate_scene_images, dataset, executor)  # fail early on an unreadable image
            with suppress(FileNotFoundError):
                legacy_path = runs_directory / config.get_checkpoint_filename(compute_legacy_fingerprint(dataset))
                legacy_path.replace(checkpoint_path)
        limits = {MAX_POSE_DELTA_KEY: torch.tensor(pose_differences).amax(0)} if dataset.task == NOVEL_VIEWS else {}
        # Free memory for the trainable copies. Weights loaded in inference mode must also be unloaded in it.
        comfy.model_management.unload_all_models()
        try:
            with torch.inference_mode(False), torch.enable_grad():
                result = optimize_tokens(config, checkpoint_path, executor)
            return replace(result, tokens=result.tokens | limits, report=f"{report}\n{result.report}")
        finally:
            gc.collect()  # the copies contain reference cycles, and the next node may need their memory
            comfy.model_management.soft_empty_cache()


def optimize_tokens(
    config: RefillTrainingConfig, checkpoint_path: Path, executor: ThreadPoolExecutor
) -> RefillTrainingResult:
    dataset, batch_size = config.scenes, config.global_batch_size
    objective, adapter = build_objective(config)

    def compute_losses(generator: torch.Generator) -> Iterator[torch.Tensor]:
        step_seed, *seeds = torch.randint(2**62, (1 + batch_size,), generator=generator).tolist()
        canvas_count = dataset.sample_canvas_count(random.Random(step_seed))

        def sample_example(seed: int) -> tuple[CanvasExample, random.Random]:
            rng = random.Random(seed)
            return dataset.sample_example(rng, canvas_count), rng

        shard = get_shard(seeds)
        micro_batch_size = max(PANEL_PIXELS_PER_PASS // (canvas_count * dataset.panel_size**2), 1)
        seed_batches = [shard[span.start : span.stop] for span in split_range(range(len(shard)), micro_batch_size)]
        prefetched = executor.map(sample_example, seed_batches[0])
        for next_seeds in [*seed_batches[1:], []]:  # load the next micro-batch while this one runs
            micro_batch, prefetched = list(prefetched), executor.map(sample_example, next_seeds)
            yield objective.compute_loss(micro_batch) / batch_size

    module = torch.nn.ModuleDict({"prompt": objective.prompt, "adapter": adapter})
    run = TrainingRun(module, config.steps, config.learning_rate, config.seed, checkpoint_path)
    run.train(compute_losses)
    tokens = {key: value.detach().cpu() for key, value in objective.prompt.export_tokens().items()}
    return RefillTrainingResult(
        tokens, adapter.export_lora(config.model), dataset.panel_size, run.losses, run.format_report()
    )


def check_models(config: RefillTrainingConfig) -> None:
    network = config.model.get_model_object(UNET_KEY)
    if detect_family(network) is not UNET:
        raise ValueError(
            f"Tokens can be trained for SD1.5, SD2 and SDXL, and not for {type(network).__name__}. "
            f"Load a checkpoint of one of those families.{get_wrapping_hint(network)}"
        )
    if not count_self_attention_layers(network) or not set(get_embedding_dims(config.clip)) <= SUPPORTED_ENCODER_NAMES:
        raise ValueError(
            f"Tokens can be trained for SD1.5, SD2 and SDXL, and not for {type(network).__name__} with "
            f"{' and '.join(get_embedding_dims(config.clip))}. Load a checkpoint of one of those families."
        )
    check_checkpoint(config.model, config.clip, config.vae)


def map_scenes[Result](
    function: Callable[[Scene], Result], dataset: SceneDataset, executor: ThreadPoolExecutor
) -> list[Result]:
    """Apply `function` to every scene, sharded across processes, and return all results on every rank."""

    def run_cancellable(scene: Scene) -> Result:
        with poll_interrupt_flag():
            return function(scene)

    shard, results = get_shard(dataset.scenes), list[Result]()
    progress = comfy.utils.ProgressBar(len(shard))
    for span in split_range(range(len(shard)), 4 * READER_THREAD_COUNT):
        comfy.model_management.throw_exception_if_processing_interrupted()
        results += executor.map(run_cancellable, shard[span.start : span.stop])
        progress.update(len(span))
    return gather_shards(results)


def build_objective(config: RefillTrainingConfig) -> tuple[DenoisingObjective, IdentityAdapter]:
    """Copy the models to the training device, and initialize the prompt and the adapter from `config.seed`."""
    adapter_class, device = ADAPTERS[config.train], config.model.load_device
    # Float16 gradients underflow, so a device without bfloat16 computes in float32.
    compute_dtype = torch.bfloat16 if comfy.model_management.should_use_bf16(device) else torch.float32
    weight_dtype = torch.float32 if adapter_class is FullFinetuneAdapter else config.model.model_dtype()
    unet, encoders = copy_submodule(config.model, UNET_KEY, device, weight_dtype), TextEncoders(config.clip, device)
    if config.model.model_size() > GRADIENT_CHECKPOINTING_THRESHOLD_BYTES:
        enable_gradient_checkpointing(unet)
    description = config.description.strip() or TASK_DESCRIPTIONS[config.scenes.task]
    has_poses, has_prompt_dropout = config.scenes.task == NOVEL_VIEWS, adapter_class is not IdentityAdapter
    with fork_seeded_rng(config.seed):
        prompt, adapter = LearnedPrompt(encoders, description, config.scenes.views, has_poses), adapter_class(unet)
    objective = DenoisingObjective(
        config.model, copy_vae(config.vae), unet, encoders, prompt.to(device), compute_dtype, has_prompt_dropout
    )
    return objective, adapter.to(device)
