"""`mltgan pretrain-encoder`."""

from pathlib import Path
from typing import Unpack

from mltgan.common.files import PathLike
from mltgan.runs.base_model import load_gan_base
from mltgan.runs.pretraining import load_albef_encoder_source, run_pretraining
from mltgan.runs.request import TrainingOptions, parse_request
from mltgan.runtime import distributed


@distributed.distributed_context()
def pretrain_encoder(*, albef: PathLike | None = None, **options: Unpack[TrainingOptions]) -> Path:
    """Train or resume the text-image encoder, and return the run directory.

    Args:
        albef: A trained ALBEF run or model file, which replaces the BiLSTM and the image backbone.
        options: The command's flags, as `TrainingOptions` lists them.
    """
    request = parse_request("pretrain", options)
    run_pretraining(request, load_gan_base(request.run), load_albef_encoder_source(albef) if albef else None)
    return request.run.path
