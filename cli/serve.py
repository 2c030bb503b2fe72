"""The serve command."""

import logging
import sys
from typing import Annotated

from typer import Option

from ..runtime.bundle import store
from ..runtime.placement.budget import show_size
from ..runtime.system.errors import HotcoldError
from ..runtime.system.progress import notify
from . import options, text_options


def serve(
    bundle: options.AnyBundle = None,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8080,
    api_key: Annotated[
        str | None,
        Option(envvar="HOTCOLD_API_KEY", help="Needed for all but /health and the page."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="Another name to answer to, such as a proxy's; repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(help="A web page that may call it, such as http://localhost:3000; repeatable."),
    ] = None,
    alias: Annotated[
        str | None, Option("-a", "--alias", help="The model's name. Default: the folder's.")
    ] = None,
    slots: text_options.Slots = None,
    max_queue: Annotated[int, Option(min=0, help="How many more may wait for a slot.")] = 64,
    chat_template: text_options.ChatTemplate = None,
    template_arguments: text_options.TemplateArguments = None,
    dense: text_options.Dense = False,
    speculate: text_options.Speculate = "auto",
    prompt_cache: text_options.PromptCache = None,
    prompt_cache_size: text_options.PromptCacheSize = None,
    prompt_cache_ram: text_options.PromptCacheRam = None,
    context: options.Context = None,
    device: options.RunDevice = "auto",
    vram_budget: options.RunBudget = None,
    ram_budget: options.RunRam = None,
    hardware: options.RunHardware = None,
    reset_gpu_index: options.ResetIndex = False,
    disable_gpu_index: options.DisableIndex = False,
    kv: options.RunKv = None,
    adapt: options.Adapt = "on",
    threads: options.Threads = None,
) -> None:
    """Serve OpenAI's, Anthropic's, Ollama's and llama.cpp's APIs, and a chat page.

    With no BUNDLE it serves every stored model, and loads each when a request names it.
    """
    from ..runtime.generate.prompt_caching import PromptCaching
    from ..runtime.server.listening import Server, address_of, is_private, listen
    from ..runtime.server.loader import Loader
    from ..runtime.server.models import Models, OneModel
    from ..runtime.server.origins import as_origin
    from ..runtime.server.service import log
    from ..runtime.server.stored_models import StoredModels

    if api_key is not None and not (api_key.strip() and api_key.isascii()):
        raise HotcoldError("The API key is empty or not ASCII. Give another, or leave it out.")
    if alias and not bundle:
        raise HotcoldError("--alias names one model. Give its bundle too, or leave it out.")
    origins = {as_origin(address) for address in allow_origin or ()}
    loader = Loader(
        threads=threads,
        context=context,
        devices=options.devices(
            device, vram_budget, ram_budget, hardware, reset_gpu_index, disable_gpu_index, kv, adapt
        ),
        slots=slots,
        max_queue=max_queue,
        template=text_options.chat_template(chat_template),
        template_arguments=text_options.template_arguments(template_arguments),
        dense=dense,
        speculate=speculate,
        prompt_cache=PromptCaching.parse(prompt_cache, prompt_cache_size, prompt_cache_ram),
    )
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(message)s", datefmt="%X")
    log.setLevel(logging.INFO)
    with listen(host, port) as listener:
        server = Server(None, listener, api_key and api_key.strip(), allow_host or (), origins)
        with server.in_background() as serving:
            models: Models
            if bundle:
                name = alias or store.name_of(bundle)
                models = OneModel(loader.load(name, bundle))
            else:
                loader.check()
                name, models = "the store", StoredModels(loader)
                notify(_describe_store([offer.name for offer in models.offers()], models.budget))
            if not api_key and not is_private(listener):
                notify("Anyone who can reach this machine can use the model. --api-key stops that.")
            with server.capture_signals():
                server.open(models)
                print(f"Serving {name} at {address_of(listener)}", flush=True)
                while serving.is_alive():
                    serving.join(0.2)  # on Windows, an endless wait is deaf to Ctrl-C
    if models.failure:
        raise models.failure
    notify("Stopped.")


def _describe_store(names: list[str], budget: int) -> str:
    if not names:
        return "No model is stored yet. `hotcold run MODEL` stores one, which is served at once."
    return f"Loading on request, within {show_size(budget)} of RAM: {', '.join(names)}."
