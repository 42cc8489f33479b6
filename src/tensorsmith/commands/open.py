"""Opening a checkpoint for Python."""

from __future__ import annotations

from typing import Unpack

from tensorsmith.base.scope import Scope, closing_on_error
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.jobs.keywords import taking
from tensorsmith.jobs.opening import opened
from tensorsmith.jobs.options import Reading
from tensorsmith.jobs.spec import JobSpec, Sources, each_source
from tensorsmith.transforms.checks import refuse_broken


@taking(Reading)
def open(source: Sources, **options: Unpack[Reading]) -> Checkpoint:
    """Open a file, a folder or an index, or several as one, reading only metadata.

    A pipeline's tensors have their component's name in front, as in "unet.conv_in.weight".
    The options apply in the order below. Rules are written like "REGEX=NEW" and "GLOB=1,0".
    """
    with closing_on_error(Scope()) as scope:
        model = opened(JobSpec.of(each_source(source), options), scope)
        refuse_broken(model)
        return model
