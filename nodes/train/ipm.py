"""Nodes that train, save and load an IPM policy."""

from dataclasses import replace
from pathlib import Path

import folder_paths
from comfy_api.latest import io

from ...families.presets import resolve_cfg
from ...samplers.ipm.policy import Policy, load_policy, save_policy
from ...samplers.ipm.request import DEFAULT_SCENE_CFG
from ...storage import reserve_filename
from ...training.ipm.run import PolicyTrainingConfig, train_policy
from ...training.plot import plot_losses_to_tensor
from ..ipm import build_start_input
from ..model_files import compute_model_digest, get_model_path
from ..progress import show_progress
from ..reporting import describe_settings
from ..schema import (
    PicturesSocket,
    PolicySocket,
    build_checkpoint_inputs,
    build_fixed_seed_input,
    build_fraction_input,
    build_guided_cfg_input,
    build_int_input,
    build_schema,
    group_inputs,
)
from .save_tracker import SaveTracker

POLICY_DIRECTORY_NAME = "ipm_policies"
SAVE_TRACKER = SaveTracker()
folder_paths.add_model_folder_path(POLICY_DIRECTORY_NAME, str(Path(folder_paths.models_dir) / POLICY_DIRECTORY_NAME))


class TrainIPM(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Train/Train IPM",
            "Trains a policy that predicts compositions for your checkpoint. Queued again, a stopped run goes on.",
            inputs=[
                *build_checkpoint_inputs("The checkpoint that you will paint with. It is not changed."),
                PicturesSocket.Input("pictures", tooltip="From Load Picture Folder or Collect Pictures."),
                build_int_input("steps", 600, 1, 1_000_000, "Updates of the weights."),
                io.Int.Input("size", default=512, min=64, max=2048, step=16, tooltip="The side that the model likes."),
                build_guided_cfg_input(DEFAULT_SCENE_CFG),
                build_start_input(),
                build_fraction_input(
                    "reward", 1.0, "The weight against subject growth. 0 trains much faster.", maximum=10.0
                ),
                io.Float.Input("learning_rate", default=2e-3, min=1e-6, max=0.1, step=1e-4, tooltip="AdamW's peak."),
                build_fraction_input("min_area", 0.1, "Subjects under this share of their picture are dropped."),
                build_fraction_input("min_confidence", 0.35, "Masks under this confidence are dropped."),
                build_fixed_seed_input("Chooses the first weights and the order of the pictures."),
            ],
            outputs=[
                PolicySocket.Output(display_name="policy"),
                io.Image.Output(display_name="loss"),
                io.String.Output(display_name="report"),
            ],
        )

    @classmethod
    @show_progress
    @group_inputs
    def execute(cls, config: PolicyTrainingConfig) -> io.NodeOutput:
        cfg = resolve_cfg(config.model, config.cfg, DEFAULT_SCENE_CFG)
        settings_report = describe_settings(config.model, config, {"cfg": cfg})
        config = replace(config, cfg=cfg)
        policy, losses, report = train_policy(config)
        return io.NodeOutput(
            policy, plot_losses_to_tensor(losses), f"{report}\n{settings_report}\nSave IPM Policy keeps the result."
        )


class SaveIPMPolicy(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Train/Save IPM Policy",
            "Saves a policy in models/ipm_policies, beside any earlier one of that name.",
            inputs=[
                PolicySocket.Input("policy", tooltip="From Train IPM."),
                io.String.Input("name", default="policy", tooltip="A number is added to it."),
            ],
            outputs=[io.String.Output(display_name="report")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, name: str | None = None, **_: object) -> int:
        return SAVE_TRACKER.compute_fingerprint(name)

    @classmethod
    def execute(cls, policy: Policy, name: str) -> io.NodeOutput:
        output_directory = Path(folder_paths.get_folder_paths(POLICY_DIRECTORY_NAME)[0])
        with reserve_filename(name, output_directory) as filename:
            save_policy(policy, output_directory / filename)
        return io.NodeOutput(SAVE_TRACKER.record_save(name, [output_directory / filename]))


class LoadIPMPolicy(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return build_schema(
            cls,
            "Train/Load IPM Policy",
            "Loads a policy for IPM Init Latent.",
            inputs=[
                io.Combo.Input(
                    "name", folder_paths.get_filename_list(POLICY_DIRECTORY_NAME), tooltip="In models/ipm_policies."
                )
            ],
            outputs=[PolicySocket.Output(display_name="policy")],
        )

    @classmethod
    def fingerprint_inputs(cls, name: str | None = None) -> str | None:
        return compute_model_digest(POLICY_DIRECTORY_NAME, name)

    @classmethod
    def execute(cls, name: str) -> io.NodeOutput:
        return io.NodeOutput(load_policy(get_model_path(POLICY_DIRECTORY_NAME, name)))
