"""A Model is a Checkpoint that knows what its folder means."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Self

from tensorsmith.base.layout import Shape
from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import Checkpoint, Origin, scope_of
from tensorsmith.core.tensor import Tensor
from tensorsmith.models.config import CONFIG_FILE, Config, Edit, Section
from tensorsmith.models.weights import ADAPTER_CONFIG, WeightsName, weights_name
from tensorsmith.storage.hidden import is_in_draft
from tensorsmith.storage.places import Place


class Component(NamedTuple):
    """One checkpoint and its config: a pipeline's `unet`, or the whole of a plain model."""

    name: str  # its subfolder, or "" if it is the whole model
    origin: Origin
    weights: WeightsName | None  # None unless a library would find its weights in its folder
    config: Config
    is_decoded: bool = False  # whether it was quantised, and no longer is

    @classmethod
    def of(cls, checkpoint: Checkpoint, name: str = "", variant: str | None = None) -> Component:
        origin = checkpoint.origin
        weights = weights_name(origin.path.name) if origin.path and origin.folder else None
        is_draft = is_in_draft(origin.folder)  # whose files have the names that they are to keep
        if weights and weights.variant not in (None, variant) and not (weights.has_usual_variant or is_draft):
            weights = None
        # A lone file's config says how to decode it, but doesn't go with it to an output.
        folder = origin.folder or (origin.path.parent if origin.path and origin.format != "gguf" else None)
        file = ADAPTER_CONFIG if weights and weights.is_adapter else CONFIG_FILE
        return cls(name, origin, weights, Config(folder and folder / file, scope_of(checkpoint)))

    @property
    def prefix(self) -> str:
        """Of its tensors' names in the model."""
        return f"{self.name}." if self.name else ""

    @property
    def has_stray_config(self) -> bool:
        """Whether its config only happens to lie beside a lone file."""
        return self.origin.folder is None and self.config.file is not None

    def path_of(self, file: str) -> str:
        """In the model's folder."""
        return f"{self.name}/{file}" if self.name else file

    def edited(self, edit: Edit) -> Component:
        return self._replace(config=self.config.edited(edit))


class Miss(NamedTuple):
    """A pattern or a choice of the user's that found nothing in one source."""

    is_error: bool  # if it finds nothing in any source. Otherwise that is a note
    explain: Callable[[], str]  # which may be slow, as it looks for a near name


class Requested(str):
    """A note on what was left out because an option says so."""

    __slots__ = ()


class Model(Checkpoint):
    """The tensors of all components, each under its component's prefix. Read once, transformed, and written once."""

    components: tuple[Component, ...]
    # The tensors that the configs describe. None as long as no transform has changed names or shapes.
    described: Mapping[str, Shape] | None = None
    warnings: tuple[str, ...] = ()  # for whoever writes it
    tokenizer_folder: Place | None = None  # if the tokenizer is not that of its own folder
    made_files: Mapping[str, Callable[[], bytes]] = MappingProxyType({})  # for a folder, from a GGUF file's metadata
    merged_files: tuple[Place, ...] = ()  # of adapters that are in its weights, and that no library may apply again
    # By option and value, each of the user's patterns that was tried here. None for one that matched.
    misses: Mapping[tuple[str, str], Miss | None] = MappingProxyType({})

    @classmethod
    def of(cls, checkpoint: Checkpoint, variant: str | None = None) -> Model:
        if isinstance(checkpoint, Model):
            return checkpoint
        model = cls((), checkpoint.metadata, checkpoint.origin, scope_of(checkpoint))
        model._tensors = checkpoint._tensors
        model.components = (Component.of(checkpoint, variant=variant),)
        return model

    @property
    def is_pipeline(self) -> bool:
        """Whether its components are subfolders."""
        return bool(self.components[0].name)

    # Changed copies

    def restructured(
        self,
        tensors: Iterable[tuple[str, Tensor]],
        metadata: Mapping[str, str] | None = None,
        *,
        notes: Sequence[str] = (),
        scope: Scope | None = None,
    ) -> Self:
        """As `derive`, for a change to names or shapes, which the configs may not agree with."""
        model = self.derive(tensors, metadata, notes=notes, scope=scope)
        if self.described is None and self.origin.folder:
            model.described = {name: tensor.shape for name, tensor in self.items()}
        return model

    def with_tensors_of(self, other: Model) -> Self:
        """This model's folder and metadata, around tensors from elsewhere."""
        model = self.restructured(other.items(), self.metadata | other.metadata, scope=scope_of(other))
        model.origin = self.origin._replace(notes=other.origin.notes)
        model.warnings = other.warnings
        return model

    def with_components(self, components: Iterable[Component]) -> Self:
        model = self.derive()
        model.components = tuple(components)
        return model

    def without_stray_config(self) -> Self:
        """Before an edit: a config that happens to lie beside a lone file isn't its own."""
        first = self.components[0]
        if self.origin.folder is not None or first.config.file is None:
            return self
        return self.with_components([first._replace(config=Config(None, scope_of(self)))])

    def without_folder(self, config: Section | None = None) -> Self:
        """For another runtime, which none of its folder's files describe."""
        model, scope = self.derive(), scope_of(self)
        model.origin = self.origin._replace(folder=None)
        own_config = Config.made(config, scope) if config else Config(None, scope)
        model.components = (Component("", model.origin, None, own_config),)
        model.described = model.tokenizer_folder = None
        return model

    def with_warning(self, warning: str) -> Self:
        model = self.derive()
        model.warnings = (*self.warnings, warning)
        return model

    def with_misses(self, misses: Mapping[tuple[str, str], Miss | None]) -> Self:
        model = self.derive()
        model.misses = {**self.misses, **misses}
        return model

    # Components

    def owner(self, name: str) -> Component | None:
        """The component of a tensor or a metadata key. A folder's name may have dots, so the longest counts."""
        owners = (component for component in self.components if name.startswith(component.prefix))
        return max(owners, key=lambda component: len(component.name), default=None)

    def tensors_of(self, component: Component) -> Mapping[str, Tensor]:
        """Under their names in the model."""
        if not self.is_pipeline:
            return self._tensors
        named = (name for name in self if name.startswith(component.prefix))
        return {name: self[name] for name in named if self.owner(name) is component}

    def part(self, name: str) -> Model:
        """One component as a model of its own, as if its folder had been opened."""
        (component,) = (component for component in self.components if component.name == name)
        if not self.is_pipeline:
            return self
        prefix = component.prefix
        tensors = ((key.removeprefix(prefix), tensor) for key, tensor in self.tensors_of(component).items())
        part = self.derive(tensors, dict(self._metadata_of(component)))
        part.origin = component.origin._replace(notes=self.origin.notes)
        part.components = (component._replace(name=""),)
        if self.described is not None:
            own = (key for key in self.described if self.owner(key) is component)
            part.described = {key.removeprefix(prefix): self.described[key] for key in own}
        return part

    def _metadata_of(self, component: Component) -> Iterator[tuple[str, str]]:
        """An entry without a prefix is every component's. A value that names a tensor records a tie."""
        for key, value in self.metadata.items():
            if self.owner(key) in (None, component):
                tied_to = value.removeprefix(component.prefix) if value in self else value
                yield key.removeprefix(component.prefix), tied_to
