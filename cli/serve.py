"""The serve command."""

import logging
import sys
from typing import Annotated

from typer import Option

from ..runtime.placement.budget import show_size
from ..runtime.system.errors import HotcoldError
from ..runtime.system.progress import notify
from . import options, text_options


def serve(
    bundle: options.BundleFolder,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8080,
    api_key: Annotated[
        str | None,
        Option(envvar="HOTCOLD_API_KEY", help="Needed for all but /health and the page."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="Another name to answer to, such as a proxy's; repeatable.")
    ] = None,
    alias: Annotated[
        str | None, Option("-a", "--alias", help="The model's name. Default: the folder's.")
    ] = None,
    slots: text_options.Slots = None,
    max_queue: Annotated[int, Option(min=0, help="How many more may wait for a slot.")] = 64,
    chat_template: text_options.ChatTemplate = None,
    template_arguments: text_options.TemplateArguments = None,
    dense: text_options.Dense = False,
    context: options.Context = None,
    device: options.RunDevice = "auto",
    vram_budget: options.RunBudget = None,
    ram_budget: options.RunRam = None,
    hardware: options.RunHardware = None,
    reset_gpu_index: options.ResetIndex = False,
    disable_gpu_index: options.DisableIndex = False,
    kv: options.RunKv = None,
    threads: options.Threads = None,
) -> None:
    """Serve OpenAI's and llama.cpp's APIs, and a chat page."""
    from ..runtime.generate.runner import Runner
    from ..runtime.server.listening import Server, address_of, is_private, listen
    from ..runtime.server.models import OneModel
    from ..runtime.server.service import Service, log

    if api_key is not None and not (api_key.strip() and api_key.isascii()):
        raise HotcoldError("The API key is empty or not ASCII. Give another, or leave it out.")
    template = text_options.chat_template(chat_template)
    arguments = text_options.template_arguments(template_arguments)
    devices = options.devices(
        device, vram_budget, ram_budget, hardware, reset_gpu_index, disable_gpu_index, kv
    )
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(message)s", datefmt="%X")
    log.setLevel(logging.INFO)
    with listen(host, port) as listener:
        server = Server(None, listener, api_key and api_key.strip(), allow_host or ())
        with server.in_background() as serving:
            runner = Runner(bundle, threads, context, devices, slots)
            chat_format = runner.chat_format(template, arguments)
            chat_format.check()
            notify(
                f"{runner.notice} {runner.slots} slots of {runner.context:,} tokens take up to "
                f"{show_size(runner.kv_bytes)}."
            )
            if chat_format.notice:
                notify(chat_format.notice)
            if sampling := runner.bundle.manifest.sampling:
                settings = ", ".join(f"{name} {value:g}" for name, value in sampling.items())
                notify(f"Requests default to the model's own sampling settings: {settings}.")
            if not api_key and not is_private(listener):
                notify("Anyone who can reach this machine can use the model. --api-key stops that.")

            name = alias or runner.bundle.folder.resolve().name
            service = Service(runner, chat_format, name, max_queue, dense)
            with server.capture_signals():
                server.open(OneModel(service))
                print(f"Serving {name} at {address_of(listener)}", flush=True)
                while serving.is_alive():
                    serving.join(0.2)  # on Windows, an endless wait is deaf to Ctrl-C
    if service.failure:
        raise service.failure
    notify("Stopped.")
