"""The command line: thin click wrappers over the Python API.

`--help` must stay fast, so these modules import nothing that loads torch or pydantic until a command runs.
"""

import click

import mltgan
from mltgan.cli import data, sampling, scoring, training, vl
from mltgan.cli.common import CommandGroup, plugin_option
from mltgan.cli.config import show_config
from mltgan.cli.doctor import run_doctor
from mltgan.cli.hub import push_model
from mltgan.cli.study import run_study


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(mltgan.__version__, prog_name="mltgan")
def main() -> None:
    """Train, sample and score text-to-image GANs.

    Try `mltgan sample "a red bird"` or `mltgan serve`. Then, on your data: pretrain-encoder, train, sample, score.
    """


# In the order of use, which is how --help lists them.
COMMANDS = (
    training.run_demo,
    data.data_group,
    show_config,
    training.pretrain_encoder,
    training.train_gan,
    sampling.sample_images,
    scoring.score_images,
    scoring.write_report,
    run_study,
    sampling.serve_playground,
    sampling.export_model,
    push_model,
    scoring.import_dmgan,
    vl.vl_group,
    run_doctor,
    data.manage_cache,
)
PLUGIN_COMMANDS = (
    show_config,
    training.pretrain_encoder,
    training.train_gan,
    sampling.sample_images,
    scoring.score_images,
    scoring.write_report,
    sampling.serve_playground,
    sampling.export_model,
    run_study,
    push_model,
)
for command in PLUGIN_COMMANDS:
    plugin_option(command)
for command in COMMANDS:
    main.add_command(command)
