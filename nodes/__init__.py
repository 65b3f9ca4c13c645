"""ComfyUI node classes. Each has a schema and a short `execute` that calls the lower packages."""

from comfy_api.latest import ComfyExtension, io

from .edit.editing import CompareReconstruction, EditPrompts, FreeInvKSampler, PasteEdit
from .edit.inversion import FreeInvInvert, FreeInvSamplers
from .edit.masks import MaskOrAlpha
from .fill.aligned import AlignedFill
from .fill.canvas import CropRight, StitchCanvas, StitchHint
from .fill.prompt import LeftRefillPrompt
from .fill.sampling import LeftRefillAttention, LeftRefillConditioning, LeftRefillSampler, MergeViews
from .fill.video import ClipFill
from .ipm import IPMInitLatent
from .patches import BlockCausalAttention, FastSampling
from .scene import MeasureExpansion, PlaceSubject, RestoreSubject
from .shadow_transfer import PlaceOnPhoto, RestorePhoto
from .tiles import MergeTiles, SplitTiles
from .train.datasets import CollectPictures, LoadPictureFolder
from .train.ipm import LoadIPMPolicy, SaveIPMPolicy, TrainIPM
from .train.leftrefill import LoadScenes, TrainLeftRefill
from .views import NovelViews, Orbit


class Easel(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        fill = AlignedFill, ClipFill, StitchCanvas, StitchHint, LeftRefillPrompt, LeftRefillSampler, CropRight
        fill_components = LeftRefillConditioning, MergeViews, LeftRefillAttention
        shadow_transfer, tiles = (PlaceOnPhoto, RestorePhoto), (SplitTiles, MergeTiles)
        scene = PlaceSubject, IPMInitLatent, RestoreSubject, *shadow_transfer, *tiles, MeasureExpansion
        edit = MaskOrAlpha, EditPrompts, FreeInvInvert, FreeInvKSampler, PasteEdit
        reconstruction = FreeInvSamplers, CompareReconstruction
        train = LoadPictureFolder, CollectPictures, TrainIPM, SaveIPMPolicy, LoadIPMPolicy, LoadScenes, TrainLeftRefill
        patches = BlockCausalAttention, FastSampling
        return [*fill, *fill_components, *scene, *edit, *reconstruction, NovelViews, Orbit, *train, *patches]
