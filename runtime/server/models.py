"""The models that a server offers, and how a request gets hold of one."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from ..bundle.manifest import MANIFEST, Manifest
from ..system.errors import BundleChanged
from ..text.chat_format import ChatFormat
from .metrics import Metrics
from .service import Service
from .visits import Visit, Workers
from .wire import Refusal

MOST_SCORES = 2**20  # log-probabilities that wait to be sent, in all replies together


@dataclass(frozen=True)
class Offer:
    """What is known of a model without loading it."""

    name: str
    folder: Path
    manifest: Manifest
    context: int
    modified: datetime


@dataclass(eq=False)
class Resident:
    """A loaded model."""

    offer: Offer
    service: Service
    claims: set[object] = field(default_factory=set)  # one for each request that is using it
    used: float = field(default_factory=time.monotonic)
    released: bool = False  # it goes as soon as it is idle

    @property
    def ram(self) -> int:
        """The most that it will take, beside its idle prompts."""
        return self.service.runner.cost.ram_bytes + self.service.runner.drafting_bytes

    @property
    def vram(self) -> int:
        return self.service.runner.cost.vram_bytes


class Models(ABC):
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # about how many completions may be under way
        self.metrics, self.residents = Metrics(), dict[Path, Resident]()
        self.reading = Workers()  # for what looks at a body or a manifest, with no model

    @property
    def loaded(self) -> list[Service]:
        return [one.service for one in self.residents.values()]

    @abstractmethod
    def offers(self) -> list[Offer]: ...

    @abstractmethod
    def offer(self, name: str | None) -> Offer:
        """The one that answers to this name, or a Refusal."""

    @abstractmethod
    def use(self, name: str | None) -> AbstractAsyncContextManager[Service]:
        """Waits until the model is loaded, and keeps it so."""

    @abstractmethod
    def chat_format(self, offer: Offer) -> ChatFormat:
        """It loads no weights, but may be slow."""

    @abstractmethod
    def release(self, name: str) -> None:
        """Unloads the model once it is idle."""

    @property
    def failure(self) -> BundleChanged | None:
        """After which the server can answer nothing."""
        return None

    async def asked_for(self, visit: Visit) -> str | None:
        return (await self.reading.run(visit, visit.envelope)).model

    def tend(self, check_files: bool) -> None:
        held = {one: one.scores for service in self.loaded for one in service.exchanges}
        if sum(held.values()) > MOST_SCORES:
            message = (
                f"More than {MOST_SCORES:,} log-probabilities are waiting to be sent. "
                "Ask for fewer, or stream the reply and read it as it comes."
            )
            max(held, key=held.__getitem__).visit.end(Refusal(message, param="logprobs"))
        for service in self.loaded if check_files else ():
            service.check_bundle()

    def close(self) -> None:
        for service in self.loaded:
            service.close()

    def join(self) -> None:
        for service in self.loaded:
            service.join()

    def _admit(self, resident: Resident) -> Resident:
        self.residents[resident.offer.folder] = resident
        self.metrics.watch(resident.service.runner)
        return resident


class OneModel(Models):
    """It answers to any name."""

    def __init__(self, service: Service) -> None:
        super().__init__(service.capacity)
        self.service, runner, bundle = service, service.runner, service.runner.bundle
        modified = datetime.fromtimestamp((bundle.folder / MANIFEST).stat().st_mtime, UTC)
        self._offer = Offer(service.name, bundle.folder, bundle.manifest, runner.context, modified)
        self._admit(Resident(self._offer, service))

    def offers(self) -> list[Offer]:
        return [self._offer]

    def offer(self, name: str | None) -> Offer:
        return self._offer

    @asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[Service]:
        yield self.service

    def chat_format(self, offer: Offer) -> ChatFormat:
        return self.service.chat_format

    def release(self, name: str) -> None:
        """It is kept, as nothing could load it again."""

    @property
    def failure(self) -> BundleChanged | None:
        return self.service.failure
