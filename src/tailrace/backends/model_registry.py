"""The registry of served models, and the routing of a request to one of them by name.

Models that the operator names are loaded at startup. A multi-model upstream, such as llama-server's router or Ollama,
is an `UpstreamModelList`. Its list may change at run time, so it is refreshed when a request names an unknown model and
when a client lists the models.

A requested name is resolved by the first of these rules that matches:

1. A model's name, one of its upstream's aliases, or a LoRA adapter.
2. An `--alias` other than `*`. The most specific wins, so `claude-haiku-*` precedes `claude-*`.
3. The default model, if it is the only one. Otherwise the model with the alias `*`.
4. The default model, if it is a chat upstream that accepts any name.
"""

import asyncio
import math
import re
import threading
import time
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Protocol

from tailrace.backends.served_model import LazyModel, ServedModel, UnavailableModel, run_in_daemon_thread
from tailrace.errors import ModelNotFoundError, ModelUnavailableError, SetupError
from tailrace.parsing.events import Notice

MODEL_LIST_TTL_SECONDS = 1.0  # rate-limits model list requests to the upstream
REFRESH_TIMEOUT_SECONDS = 3.0  # bounds the delay that a hung upstream adds to requests for other models
CATCH_ALL_ALIAS = "*"
_MAX_NAME_LENGTH = 4096  # a longer name is unknown, which bounds the cost of matching it
_MAX_QUOTED_NAME_LENGTH = 200
_MAX_LISTED_NAMES = 100  # in the error for an unknown name


class ListedModel(Protocol):
    """One entry of an upstream's model list."""

    @property
    def names(self) -> Sequence[str]:
        """The model's name, followed by its aliases."""

    @property
    def supports_chat(self) -> bool: ...


class UpstreamModelList:
    """A cached list of an upstream's models.

    `fetch_entries` blocks and raises `SetupError`. `create_model` builds a `LazyModel` from a name, without I/O.
    """

    def __init__(
        self,
        entries: Sequence[ListedModel],
        fetch_entries: Callable[[], Sequence[ListedModel]],
        create_model: Callable[[str, "UpstreamModelList"], LazyModel],
    ) -> None:
        self.models: list[ServedModel] = []
        self.known_models: dict[str, LazyModel] = {}  # a delisted model may still have requests in flight
        self._fetch_entries = fetch_entries
        self._create_model = create_model
        self._refresh_future: Future[None] | None = None
        self._refreshed_at = -math.inf
        self._is_reachable = True
        self._update_models(entries)

    async def refresh(self) -> bool:
        """Refresh the list and return whether the upstream responded. On failure, the previous list is kept."""
        if self._refresh_future is None or (
            self._refresh_future.done() and time.monotonic() - self._refreshed_at > MODEL_LIST_TTL_SECONDS
        ):
            self._refresh_future = run_in_daemon_thread(self._reload_models)
        await asyncio.wrap_future(self._refresh_future)
        return self._is_reachable

    def _reload_models(self) -> None:
        is_reachable = False
        with suppress(SetupError):
            self._update_models(self._fetch_entries())
            is_reachable = True
        self._is_reachable, self._refreshed_at = is_reachable, time.monotonic()

    def _update_models(self, entries: Sequence[ListedModel]) -> None:
        """Update `models`, in first-seen order so that a new model does not become the default."""
        by_name = {entry.names[0]: entry for entry in entries}
        known_models = self.known_models | {
            name: self._create_model(name, self) for name in by_name if name not in self.known_models
        }
        for name, entry in by_name.items():
            known_models[name].aliases, known_models[name].supports_chat = entry.names[1:], entry.supports_chat
        self.known_models = known_models
        self.models = sorted(
            (known_models[name] for name in known_models if name in by_name), key=lambda model: not model.supports_chat
        )


type ModelEntry = ServedModel | UpstreamModelList


class ModelGroup:
    """The models of one configured source. A reload moves the group of an unchanged source to the new registry.

    While the source's upstream is unavailable, `entries` has only an `UnavailableModel`, and a thread retries the load.
    """

    def __init__(self, entries: Sequence[ModelEntry], *, has_unknown_names: bool = False) -> None:
        self.entries = entries
        self.has_unknown_names = has_unknown_names  # until it is loaded, any name may be one of its models
        self.stop_loading = threading.Event()

    @property
    def models(self) -> list[ServedModel]:
        return [
            model
            for entry in self.entries
            for model in (entry.models if isinstance(entry, UpstreamModelList) else [entry])
        ]

    async def aclose(self) -> None:
        self.stop_loading.set()
        for entry in self.entries:
            for model in entry.known_models.values() if isinstance(entry, UpstreamModelList) else [entry]:
                await model.aclose()


@dataclass(frozen=True, slots=True)
class ModelSelection:
    served_model: ServedModel
    notices: tuple[Notice, ...] = ()
    is_alias: bool = False  # the requested name matched an `--alias`, so the upstream does not know it


class ModelRegistry:
    """All served models. The first is the default. If two have the same name, the earlier is served.

    `aliases` maps each name or pattern to a group, whose first model it selects.
    """

    def __init__(
        self, entries: Sequence[ModelEntry | ModelGroup], aliases: Mapping[str, ModelGroup] | None = None
    ) -> None:
        self.groups = [entry if isinstance(entry, ModelGroup) else ModelGroup([entry]) for entry in entries]
        aliases = aliases or {}
        self._catch_all_group = aliases.get(CATCH_ALL_ALIAS)
        self._groups_by_pattern = {
            re.sub(r"[?[]", r"[\g<0>]", alias): aliases[alias]  # only `*` is a wildcard
            for alias in sorted(aliases, key=lambda alias: ("*" in alias, -len(alias.replace("*", ""))))
            if alias != CATCH_ALL_ALIAS
        }

    @property
    def models(self) -> list[ServedModel]:
        by_name: dict[str, ServedModel] = {}
        for group in self.groups:
            for model in group.models:
                if model.name:
                    by_name.setdefault(model.name, model)
        return list(by_name.values())

    @property
    def has_chat_body_model(self) -> bool:
        return any(
            isinstance(entry, ServedModel) and entry.accepts_chat_body
            for group in self.groups
            for entry in group.entries
        )

    async def refresh(self) -> None:
        """Refresh the upstreams' model lists. One that is not fetched within the timeout keeps its previous list."""
        entries = (entry for group in self.groups for entry in group.entries)
        if model_lists := [entry for entry in entries if isinstance(entry, UpstreamModelList)]:
            with suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_TIMEOUT_SECONDS):
                    await asyncio.gather(*(model_list.refresh() for model_list in model_lists))

    async def find_model(self, name: str) -> ServedModel | None:
        """Return the model that has `name` as its name, an alias other than `*` or a LoRA adapter, or None."""
        if served_model := self._find_cached_model(name) or self._find_aliased_model(name):
            return served_model
        await self.refresh()
        return self._find_cached_model(name) or self._find_aliased_model(name) or self._find_sanitized_model(name)

    async def select_model(self, name: str) -> ModelSelection:
        """Select the model for `name`, or the default if it is empty.

        Raises `ModelNotFoundError` for an unknown name, and `ModelUnavailableError` if the model's upstream is down.
        """
        if 0 < len(name) <= _MAX_NAME_LENGTH and (served_model := await self.find_model(name)):
            selection = ModelSelection(served_model, is_alias=self._find_cached_model(name) is None)
        else:
            selection = await self._select_fallback_model(name)
        if isinstance(selection.served_model, UnavailableModel):
            raise selection.served_model.build_error()
        return selection

    async def aclose(self, *, shared_with: "ModelRegistry | None" = None) -> None:
        """Close the models, except those that are also in the registry `shared_with`."""
        for group in self.groups:
            if shared_with is None or group not in shared_with.groups:
                await group.aclose()

    async def _select_fallback_model(self, name: str) -> ModelSelection:
        group = (name and self._catch_all_group) or self.groups[0]
        if not group.models:
            await self.refresh()
        if not (candidates := group.models):
            raise ModelUnavailableError("the upstream lists no model")
        fallback_model, models = candidates[0], self.models
        has_one_model = len(self.groups) == 1 and len(models) <= 1
        if not name or has_one_model:
            return ModelSelection(fallback_model)
        if self._catch_all_group is None and any(group.has_unknown_names for group in self.groups):
            return ModelSelection(UnavailableModel(""))
        if fallback_model.accepts_model_name(name):
            return ModelSelection(fallback_model)
        if self._catch_all_group:
            return ModelSelection(fallback_model, (Notice("unknown_model", name[:_MAX_QUOTED_NAME_LENGTH]),))
        names = list(dict.fromkeys(listed_name for model in models for listed_name in (model.name, *model.adapters)))
        raise ModelNotFoundError(
            f"model: there is no model {name[:_MAX_QUOTED_NAME_LENGTH]!r}. The server has "
            f"{', '.join(names[:_MAX_LISTED_NAMES])}{', and more' if len(names) > _MAX_LISTED_NAMES else ''}"
        )

    def _find_cached_model(self, name: str) -> ServedModel | None:
        models = self.models
        exact_matches = [model for model in models if name == model.name]
        return next(
            iter(exact_matches or (model for model in models if name in (*model.aliases, *model.adapters))), None
        )

    def _find_aliased_model(self, name: str) -> ServedModel | None:
        name = unicodedata.normalize("NFC", name)
        for pattern, group in self._groups_by_pattern.items():
            if fnmatchcase(name, pattern):
                return next(iter(group.models), None)
        return None

    def _find_sanitized_model(self, name: str) -> ServedModel | None:
        """Match a name in another Unicode form, or with the `_` that `connect` writes for a character like `$`."""
        name = unicodedata.normalize("NFC", name)
        for model in self.models:
            if len(model.name) == len(name) and all(
                actual == requested or (requested == "_" and (actual in "${" or not actual.isprintable()))
                for actual, requested in zip(model.name, name, strict=True)
            ):
                return model
        return None
