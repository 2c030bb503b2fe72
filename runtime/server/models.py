"""The models that a server offers, and how a request gets hold of one."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from ..bundle.manifest import Manifest
from ..system.errors import BundleChanged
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


class Models(ABC):
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # about how many completions may be under way
        self.metrics = Metrics()
        self.reading = Workers()  # for what looks at a body or a manifest, with no model

    @property
    @abstractmethod
    def loaded(self) -> Collection[Service]: ...

    @abstractmethod
    def offers(self) -> list[Offer]: ...

    @abstractmethod
    def offer(self, name: str | None) -> Offer:
        """The one that answers to this name, or a Refusal."""

    @abstractmethod
    def use(self, name: str | None) -> AbstractAsyncContextManager[Service]:
        """Waits until the model is loaded, and keeps it so."""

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


class OneModel(Models):
    """It answers to any name."""

    def __init__(self, service: Service) -> None:
        super().__init__(service.capacity)
        self.service, runner = service, service.runner
        self._offer = Offer(
            service.name, runner.bundle.folder, runner.bundle.manifest, runner.context
        )
        self.metrics.watch(runner)

    @property
    def loaded(self) -> Collection[Service]:
        return [self.service]

    def offers(self) -> list[Offer]:
        return [self._offer]

    def offer(self, name: str | None) -> Offer:
        return self._offer

    @asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[Service]:
        yield self.service

    @property
    def failure(self) -> BundleChanged | None:
        return self.service.failure
