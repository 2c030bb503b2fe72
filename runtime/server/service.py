"""One loaded model: the thread that runs it, and its queue."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ..generate.generation import Event, Generation, Job
from ..generate.replying import CannotContinue
from ..generate.runner import Runner
from ..system.errors import BundleChanged
from ..text.chat_format import ChatFormat
from .reply import Reply
from .request import Request
from .visits import Visit, Workers
from .wire import Refusal, shutting_down

if TYPE_CHECKING:
    from ..text.grammar.constraint import Constraint
    from ..text.grammar.steering import Steering
    from .exchange import Exchange

log = logging.getLogger("hotcold.server")


class Service:
    def __init__(
        self, runner: Runner, chat_format: ChatFormat, name: str, max_queue: int, dense: bool
    ) -> None:
        self.runner, self.chat_format, self.name, self.dense = runner, chat_format, name, dense
        self.capacity = runner.slots + max_queue
        self.exchanges = set["Exchange"]()
        self.spec = runner.bundle.spec
        self.failure: BundleChanged | None = None  # after which it can answer nothing
        self._preparing, self._closed = 0, False
        # A slow grammar then delays only other grammars, and so on.
        self.prompts, self._grammars, self.replies = Workers(), Workers(), Workers()
        self._wanted = threading.Event()
        self._thread = threading.Thread(target=self._run_model, name="hotcold-model", daemon=True)
        self._thread.start()

    async def prepare(self, visit: Visit, read: Callable[[bytearray, Runner], Request]) -> Reply:
        def parse() -> Request:
            """Again for each stage, as a parsed body can be thirty times too large to queue."""
            request = read(visit.body, self.runner)
            return request.begun_anew() if anew else request

        def survey() -> tuple[int, bool]:
            request = parse()
            return request.n * len(request.prompts), request.constrained

        def constrain() -> "Constraint | Steering | None":
            return parse().constraint(self.runner, self.chat_format, visit.over)

        def prepare() -> Reply:
            request = parse()
            job = replace(request.job, constraint=constraint, dense=self.dense)
            request = replace(request, job=job)
            return request.prepare(self.runner, self.chat_format, self.name, visit)

        constraint, anew = None, False
        count, constrained = await self.prompts.run(visit, survey)
        self._check_room(count)
        self._preparing += count
        try:
            if constrained:
                try:
                    constraint = await self._grammars.run(visit, constrain, large=False)
                except CannotContinue:  # as when a finished conversation is to be summed up in JSON
                    anew = True
                    constraint = await self._grammars.run(visit, constrain, large=False)
            reply = await self.prompts.run(visit, prepare)
        finally:
            self._preparing -= count
        visit.forget_body()
        self._check_room(0)
        return reply

    def submit(self, job: Job, listen: Callable[[Event], None]) -> Generation:
        generation = self.runner.submit(job, listen)
        self._wanted.set()
        return generation

    def check_bundle(self) -> None:
        try:
            self.runner.bundle.check_unchanged()
        except BundleChanged as error:
            self.failure = error

    def close(self) -> None:
        self._closed = True
        self._wanted.set()

    def join(self) -> None:
        self._thread.join()

    def _check_room(self, count: int) -> None:
        if self._closed:
            raise shutting_down()
        if count > self.capacity:
            raise Refusal(
                f"This asks for {count:,} completions, and the server holds {self.capacity:,}. "
                "Send fewer at a time, or raise --max-queue."
            )
        if count and self.runner.scheduler.wanted + self._preparing + count > self.capacity:
            raise Refusal("The queue is full. Try again shortly.", 429, code="queue_full")

    def _run_model(self) -> None:
        scheduler = self.runner.scheduler
        while not self._closed:
            self._wanted.wait()
            self._wanted.clear()
            while scheduler.load and not self._closed:
                try:
                    scheduler.step()
                except BaseException:  # as a panic in a Rust library is; this thread must go on
                    log.exception("A step failed.")
