"""From a model to published files: transform, plan, write, check, publish."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import files_in
from tensorsmith.errors import ArgumentError
from tensorsmith.jobs.destination import Destination
from tensorsmith.jobs.opening import file_versions, for_output
from tensorsmith.jobs.spec import JobSpec
from tensorsmith.models.model import Model
from tensorsmith.output.dispatch import Sharing, write_files
from tensorsmith.output.plan import Plan, plan_output
from tensorsmith.output.report import Conversion, PlannedTensor
from tensorsmith.output.usability import warnings_for
from tensorsmith.streaming.executor import Executor
from tensorsmith.transforms import blocks, nesting, targets
from tensorsmith.transforms.quantize import refuse_scheme


def refuse_unfit(spec: JobSpec, destination: Destination, run: Mapping[str, Any]) -> None:
    """The options that this destination can't honour. It is known before anything is opened."""
    format = destination.format
    if spec.option("keep_nesting"):
        refuse_flat_format(format.name)
        if spec.option("metadata") or spec.option("drop_metadata"):
            raise ArgumentError(
                "--keep-nesting writes the plain values where they are, and no metadata. "
                "To change them, use load() and save() in Python."
            )
    if (scheme := spec.option("quantize")) is not None:
        refuse_scheme(scheme, format.name)
    blocks.refuse_unfit(format.name, scheme, spec.option("tensor_type"), spec.option("imatrix"))
    if run.get("scheduler") and "shards" not in format.abilities:
        raise ArgumentError(f"a cluster writes safetensors only, not {format.name}")
    targets.refuse_format(spec.option("target"), format.name)
    if spec.option("config") and not destination.is_folder and spec.option("target") != targets.LLAMA_CPP:
        raise ArgumentError(f"--config needs a model folder, and {destination.path} is one file. End it with '/'.")


def refuse_flat_format(format: str) -> None:
    if format != "pytorch":
        raise ArgumentError(
            f"--keep-nesting is for PyTorch output, such as a .pt file, and {format} holds only named tensors. "
            f"Leave it out to write them under flat names."
        )


def write(model: Model, spec: JobSpec, run: Mapping[str, Any]) -> Conversion:
    """`run` has the options of Running and Distributing. A model that the job opened is closed."""
    destination, executor = spec.destination, Executor(run.get("threads"), run.get("progress"))
    assert destination is not None
    sharing = None
    if spec.is_portable:
        resume = bool(run.get("resume"))
        sharing = Sharing(spec, file_versions(model), run.get("scheduler"), resume, run.get("threads"))
    keep_nesting = spec.option("keep_nesting")
    if keep_nesting:
        model = nesting.with_union_noted(model, len(spec.sources))
    model = for_output(model, spec)
    if sharing and spec.option("imatrix"):  # which has been opened only now
        sharing = sharing._replace(versions=file_versions(model))
    with Scope() as scope:
        plan = plan_output(model, destination, scope, force=bool(run.get("force")), keep_nesting=keep_nesting)
        if not run.get("resume"):  # whose draft has taken some of the room already
            plan.publication.check_room()
        cautions = warnings_for(model, destination, plan, is_quantized=bool(spec.option("quantize")))
        for caution in cautions:  # beforehand, while there is time to stop
            warnings.warn(caution, stacklevel=5 if spec.is_portable else 4)  # the caller of convert, or of save
        errors: dict[str, float] = {}
        if not run.get("dry_run"):
            errors = _carry_out(plan, model, spec, sharing, executor, scope, verify=bool(run.get("verify")))
    return Conversion(
        files={plan.publication.folder / name: file.size for name, file in plan.files.items()},
        tensors=tuple(model),
        left_out=(*model.origin.notes, *plan.notes),
        plan=tuple(map(PlannedTensor.of, model.values())) if run.get("dry_run") else (),
        warnings=cautions,
        copied=tuple(plan.copied),
        replaced=tuple(sorted(plan.publication.replaced)),
        relative_errors=errors,
    )


def _carry_out(
    plan: Plan, model: Model, spec: JobSpec, sharing: Sharing | None, executor: Executor, scope: Scope, *, verify: bool
) -> dict[str, float]:
    """Gives the errors of what was quantised."""
    assert spec.destination is not None
    fingerprint = sharing.fingerprint(plan) if sharing else None
    # Only an object store can be left half replaced.
    request = spec.digest() if sharing and not isinstance(spec.destination.path, Path) else None
    with plan.publication.drafting(fingerprint, resume=bool(sharing and sharing.resume), request=request) as draft:
        executor.expect(sum(file.payload_bytes for file in plan.files.values()) * (2 if verify else 1))
        errors = write_files(plan, draft, sharing, executor)
        for file in files_in(model) if sharing else ():  # also those that were read only to plan
            file.require_unchanged()
        if verify:
            from tensorsmith.output.read_back import read_back

            read_back(plan, draft, spec.destination.format, executor)
        scope.close()  # Windows can't replace a file that is open
        if sharing:
            model.close()
    return dict(sorted(errors.items(), key=lambda item: (-item[1], item[0])))
