"""Serving the store: a model is loaded when it is asked for, and stays until its room is needed.

All of this happens on the event loop, but for the slow work, which has one thread. Loads take turns
in the order they were asked for. A model that is in a load's way takes no more requests, so that
even a busy one lets the other have its turn.
"""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ..backends.gpu import driver
from ..bundle import store
from ..bundle.manifest import PLACEMENT
from ..bundle.reader import Bundle, is_bundle
from ..placement.budget import parse_size, show_size
from ..placement.stored import read_placement
from ..system.errors import HotcoldError
from ..system.ram import ram_at_hand
from ..text.chat_format import ChatFormat
from .loader import Loader
from .models import Models, Offer, Resident
from .service import Service, log
from .visits import GONE
from .wire import Refusal, shutting_down

_MOST_NAMED = 10

T = TypeVar("T")


@dataclass
class _Load:
    task: "asyncio.Task[Resident | Refusal]"
    claims: set[object] = field(default_factory=set)  # one for each request that waits for it


class StoredModels(Models):
    def __init__(self, loader: Loader) -> None:
        super().__init__((loader.slots or 1) + loader.max_queue)
        given = loader.devices.ram_budget
        self._given = None if given is None else parse_size(given, "RAM budget")
        self._loader, self.budget = loader, self._whole_budget()
        self._offers, self._loads = dict[Path, Offer](), dict[Path, _Load]()
        self._in_the_way: Collection[Path] = ()
        self._turn, self._changed = asyncio.Lock(), asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "hotcold-loading")
        self._last, self._closed = "", False

    def offers(self) -> list[Offer]:
        found = []
        for entry in store.entries():
            with suppress(HotcoldError):  # which asking for it by name will show
                found.append(self._offer_of(entry))
        self._offers = {offer.folder: offer for offer in found}
        return found

    def offer(self, name: str | None) -> Offer:
        """A name is only ever looked up in the store."""
        try:
            if entry := store.find(name.removesuffix(":latest") if name else self._last):
                return self._offer_of(entry)
        except HotcoldError as error:
            raise Refusal(str(error), 500) from None
        offers = self.offers()
        if not name and len(offers) == 1:
            return offers[0]
        names = ", ".join(offer.name for offer in offers[:_MOST_NAMED])
        remedy = f"Ask for one of: {names}." if names else "Store one with `hotcold run MODEL`."
        if not name:
            raise Refusal(f"The request names no model. {remedy}", param="model")
        message = f"No stored model is named {name[:80]!r}. {remedy}"
        raise Refusal(message, 404, "model", "model_not_found")

    def chat_format(self, offer: Offer) -> ChatFormat:
        if resident := self.residents.get(offer.folder):
            return resident.service.chat_format
        spec, loader = offer.manifest.spec, self._loader
        tokenizer = Bundle(offer.folder).tokenizer
        return ChatFormat(tokenizer, loader.template, loader.template_arguments, spec.has_encoder)

    @asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[Service]:
        claim = object()
        try:
            resident = await self._claim(self.offer(name), claim)
            self._last, resident.released = resident.offer.name, False
            yield resident.service
        finally:
            for load in self._loads.values():
                load.claims.discard(claim)
            for one in self.residents.values():
                if claim in one.claims:
                    one.claims.remove(claim)
                    one.used = time.monotonic()
            self._changed.set()

    def release(self, name: str) -> None:
        for one in self.residents.values():
            one.released |= one.offer.name == name

    def tend(self, check_files: bool) -> None:
        super().tend(check_files)
        for one in list(self.residents.values()):
            if failure := one.service.failure:
                for exchange in one.service.exchanges:
                    exchange.visit.end(Refusal.of(failure))
            if check_files and not is_bundle(one.offer.folder):  # replaced, or removed
                one.released = True
            if (failure or one.released) and not one.claims:
                self._unload(one.offer.folder)

    def close(self) -> None:
        self._closed = True
        super().close()

    def join(self) -> None:
        self._thread.shutdown()
        super().join()

    def _whole_budget(self) -> int:
        return ram_at_hand() if self._given is None else self._given

    def _offer_of(self, entry: store.Entry) -> Offer:
        if entry.folder not in self._offers:
            manifest = entry.manifest()
            planned = read_placement(entry.folder / PLACEMENT, manifest.spec).context
            context = min(self._loader.context or planned, manifest.spec.max_context)
            offer = Offer(entry.name, entry.folder, manifest, context, entry.modified)
            self._offers[entry.folder] = offer
        return self._offers[entry.folder]

    async def _claim(self, offer: Offer, claim: object) -> Resident:
        folder, resident = offer.folder, self.residents.get(offer.folder)
        if resident and resident.service.failure:
            raise resident.service.failure
        if resident and folder not in self._in_the_way:
            resident.claims.add(claim)
            return resident
        if sum(len(load.claims) for load in self._loads.values()) >= self.capacity:
            message = "Too many requests are waiting for a model to load. Try again shortly."
            raise Refusal(message, 429, code="queue_full")
        if folder not in self._loads:
            self._loads[folder] = _Load(asyncio.create_task(self._take_turn(offer)))
        self._loads[folder].claims.add(claim)
        outcome = await asyncio.shield(self._loads[folder].task)  # it may be others' too
        if isinstance(outcome, Resident):
            return outcome
        if (current := self.offer(offer.name)).folder != folder:  # it was replaced meanwhile
            return await self._claim(current, claim)
        raise outcome

    async def _take_turn(self, offer: Offer) -> Resident | Refusal:
        claims = self._loads[offer.folder].claims
        try:
            async with self._turn:
                resident = self.residents.get(offer.folder) or await self._load(offer, claims)
                resident.claims |= claims
                return resident
        except Exception as error:  # returned, since nobody may be waiting for it any more
            if isinstance(error, Refusal):
                return error
            unexpected = None if isinstance(error, HotcoldError) else error
            log.error("%s did not load. %s", offer.name, error, exc_info=unexpected)
            return Refusal(f"{offer.name} did not load. {Refusal.of(error)}", 500)
        finally:
            del self._loads[offer.folder]

    async def _load(self, offer: Offer, claims: set[object]) -> Resident:
        loader = replace(self._loader, context=offer.context)

        def measure() -> tuple[int, int | None]:
            bundle = Bundle(offer.folder)
            return loader.least_ram(bundle), bundle.placement.ram_budget

        need, solved_for = await self._slowly(measure)
        cap = solved_for if self._given is None and solved_for else self.budget
        await self._make_room(min(need, cap), claims)
        if not claims:  # so the room may not have been made
            raise Refusal("Nobody is waiting for the model.", GONE)
        await self._slowly(gc.collect)  # behind any unloading, which must be over first
        if self._closed:
            raise shutting_down()
        if self.residents:
            left = min(cap, self._share_spare_ram(need))
            loader = replace(loader, devices=replace(loader.devices, ram_budget=f"{left}B"))
        else:
            self.budget = self._whole_budget()  # other programs come and go
        log.info("Loading %s.", offer.name)
        service = await self._slowly(lambda: loader.load(offer.name, offer.folder))
        if self._closed:
            service.close()
        resident = self._admit(Resident(offer, service))
        self._share_spare_ram(0)
        return resident

    def _share_spare_ram(self, need: int) -> int:
        """Among the idle prompts, which give way to a model that is coming. Returns the rest."""
        left = self.budget - sum(one.ram for one in self.residents.values())
        share = self._loader.prompt_cache.share_of(max(0, left - need)) // len(self.residents)
        for one in self.residents.values():
            runner = one.service.runner
            runner.idle_prompts.resize(min(share, runner.prompt_cache_bytes))
            left -= runner.idle_prompts.limit
        return left

    async def _make_room(self, need: int, claims: set[object]) -> None:
        """It gives up when the last request that wanted the room has gone."""
        try:
            while claims and (going := self._must_go(need)):
                self._in_the_way = going
                if idle := [folder for folder in going if not self.residents[folder].claims]:
                    self._unload(idle[0])
                else:
                    self._changed.clear()
                    await self._changed.wait()
        finally:
            self._in_the_way = ()

    def _must_go(self, need: int) -> list[Path]:
        """The idle before the busy, and then those unused for longest.

        A model on a GPU was given all of it, so it must go for the next to have any.
        """
        order = sorted(self.residents.values(), key=lambda one: (bool(one.claims), one.used))
        going, free = [], self.budget - sum(one.ram for one in order)
        for one in order:
            if free < need or one.vram:
                going.append(one.offer.folder)
                free += one.ram
        return going

    def _unload(self, folder: Path) -> None:
        resident = self.residents.pop(folder)
        log.info("Unloading %s, which had %s.", resident.offer.name, show_size(resident.ram))
        self.metrics.forget(resident.service.runner)
        resident.service.close()
        self._thread.submit(resident.service.join)
        self._thread.submit(gc.collect)  # its parts refer to each other
        self._thread.submit(store.tidy)
        if resident.vram and (placement := resident.service.runner.placement):
            # CuPy keeps what is freed for itself, until the cards are next opened.
            used = [gpu for gpu, size in enumerate(placement.vram_budgets) if size]
            self._thread.submit(driver.find_cards, used)
        self._changed.set()

    async def _slowly(self, task: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(task))
