"""Opening a file, an index or a folder as a Model."""

from __future__ import annotations

from functools import partial

from tensorsmith import formats
from tensorsmith.errors import NoModelError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.containers import archive_of, unwrapped
from tensorsmith.formats.names import visible_names
from tensorsmith.models import checkpoints
from tensorsmith.models.model import Miss, Model
from tensorsmith.models.weights import entry_points


def read_model(source: Input, variant: str | None = None, root: str | None = None) -> Model:
    """All that it lists, broken entries included. `root` may pick one of an archive's checkpoints."""
    model = _read(source, root, variant=variant)
    return _with_variant_checked(model, source, variant) if variant else model


def _read(source: Input, root: str | None = None, *, variant: str | None) -> Model:
    source = unwrapped(source)
    if not source.is_folder:
        return Model.of(checkpoints.read(source), variant)
    return _read_archive(source, root, variant) if archive_of(source.path) else _read_folder(source, variant)


def _read_archive(source: Input, root: str | None, variant: str | None) -> Model:
    """As a folder, unless it stands for no one model, or `root` picks another of its checkpoints."""
    from tensorsmith.models import archives

    try:
        model = _read_folder(source, variant)
    except NoModelError:
        members = archives.checkpoints_in(source)
        if not members:
            raise
    else:
        if formats.identify(source):
            return model
        members = archives.checkpoints_for_root(model, source, root)
        if not members:
            return archives.with_others_noted(model, source)
    return archives.joined(source, members, root, partial(_read, variant=variant), variant)


def _read_folder(folder: Input, variant: str | None) -> Model:
    if formats.identify(folder):
        return Model.of(checkpoints.read(folder), variant)
    from tensorsmith.models import companions, pipelines

    if names := pipelines.component_names(folder):
        parts = {name: checkpoints.read(folder.child(name), variant) for name in names}
        model = pipelines.joined(folder, parts, variant)
    else:
        model = Model.of(checkpoints.read(folder, variant), variant)
    return companions.with_unread_noted(model, folder)


def _with_variant_checked(model: Model, source: Input, variant: str) -> Model:
    """Some components may lack the variant, and some sources, but not all of them."""
    lacking = [each for each in model.components if each.weights is None or each.weights.variant != variant]

    def explain() -> str:
        folders = [Input(each.origin.folder, source.scope) for each in model.components if each.origin.folder]
        found = {name.variant for folder in folders for name in entry_points(visible_names(folder)).values()}
        others = sorted(filter(None, found))
        hint = f"The variants are {some_of(others, 8)}." if others else "It has none, so leave out --variant."
        return f"{source.path}: there is no variant {variant!r}. {hint}"

    is_missed = len(lacking) == len(model.components)
    model = model.with_misses({("variant", variant): Miss(True, explain) if is_missed else None})
    if lacking and source.is_folder:
        names = some_of([each.name or source.path.name for each in lacking], 8)
        return model.derive(notes=[f"--variant {variant} for {names}, where there is no such variant"])
    return model
