"""The `tidehorn` command. Each subcommand imports what it needs, so help is quick and a client needs no PyTorch."""

import shutil
import signal
import sys
from contextlib import closing, suppress
from functools import partial
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from tidehorn.errors import TidehornError
from tidehorn_client.errors import ServerError
from tidehorn_client.formats import printable

app = typer.Typer(
    help="Build speech and text models for Triton Inference Server, serve them, and call them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

REPOSITORY = Path("model_repository")
Repository = Annotated[Path, Option(help="The model repository.")]
Url = Annotated[str, Option(envvar="TIDEHORN_URL", help="HOST:PORT for gRPC, or http://HOST:PORT.")]
GrpcUrl = Annotated[str, Option(envvar="TIDEHORN_URL", help="Triton's HOST:PORT for gRPC.")]
Lora = Annotated[str | None, Option(help="One of the adapters that the model was built with.")]


_limit = partial(Option, rich_help_panel="Limits (the defaults suit the model and the device)")
_lossy = partial(Option, rich_help_panel="Formats (faster and smaller, at some cost in accuracy)")
_feature = partial(Option, rich_help_panel="Features")


def _port(name: str) -> Any:
    return Option(help=f"For {name}; 0 takes any free port.", min=0, max=65535)


@app.command()
def build(
    context: typer.Context,
    model: Annotated[
        str | None,
        Argument(help="A hub id, a folder, or an OpenAI .pt file. Without it, build what models.toml lists."),
    ] = None,
    name: Annotated[str | None, Option(help="The ensemble's name. By default the last part of MODEL.")] = None,
    repository: Repository = REPOSITORY,
    device: Annotated[str | None, Option(help="auto, cpu or cuda.")] = None,
    dtype: Annotated[str | None, Option(help="auto, float32, float16 or bfloat16.")] = None,
    executor: Annotated[str | None, Option(help="auto, tensorrt, onnxruntime or torch.")] = None,
    quantize: Annotated[str | None, _lossy(help="int8 or int4 weights, or fp8 weights and activations.")] = None,
    kv_cache: Annotated[str | None, _lossy(help="int8 or fp8 keys and values.")] = None,
    state_dtype: Annotated[str | None, _lossy(help="float16 or bfloat16 for Mamba's state.")] = None,
    streaming: Annotated[
        bool | None, Option(help="Answer in pieces, which unary calls cannot take. The default for text models.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="A hub id or a folder, for a checkpoint without one.")] = None,
    chatglm_version: Annotated[int | None, Option(help="2 or 3, if the checkpoint's files do not tell.")] = None,
    lora: Annotated[list[str] | None, _feature(help="NAME=PATH of a PEFT adapter. Repeat it for several.")] = None,
    draft: Annotated[
        str | None, _feature(help="A small model with the same tokenizer, for speculative decoding.")
    ] = None,
    attention_window: Annotated[
        list[int] | None, _feature(help="Tokens that a layer sees. Repeat it for layers in turn.")
    ] = None,
    sink_tokens: Annotated[int | None, _feature(help="First tokens that stay in view beyond the window.")] = None,
    tp: Annotated[int | None, _feature(help="GPUs that share each layer.")] = None,
    pp: Annotated[int | None, _feature(help="Stages that the layers are divided among.")] = None,
    max_batch_size: Annotated[int | None, _limit(help="Sequences decoded at once, and rows in a request.")] = None,
    max_input_length: Annotated[int | None, _limit(help="Tokens in a prompt.")] = None,
    max_sequence_length: Annotated[int | None, _limit(help="Tokens in a prompt and its output together.")] = None,
    max_step_tokens: Annotated[int | None, _limit(help="Tokens computed in one step.")] = None,
    page_size: Annotated[int | None, _limit(help="Tokens in a page of keys and values.")] = None,
    max_beam_width: Annotated[int | None, _limit(help="Beams in a search.")] = None,
    max_queue_size: Annotated[int | None, _limit(help="Requests in a queue, past which one is refused.")] = None,
    memory_budget: Annotated[str | None, _limit(help="Memory for weights and pools, such as 20GiB.")] = None,
) -> None:
    """Build a checkpoint into a model repository."""
    from tidehorn_build.recipe import Recipe, given_flags, read_listing
    from tidehorn_build.repository import build_listed

    given = given_flags(context.params)
    if model is None:
        if given or name or not read_listing(repository):
            raise TidehornError(f"Name a MODEL, or list models and their options in {repository / 'models.toml'}.")
        build_listed(repository)
    else:
        recipe = Recipe.from_flags(given)
        from tidehorn_build.build import build as build_model

        build_model(recipe, name or Path(model).resolve().name.removesuffix(".pt"), repository)
    print(f"Built. Serve it with: tidehorn serve --repository {repository}", file=sys.stderr)


@app.command()
def inspect(
    name: Annotated[str | None, Argument(help="By default every model.")] = None, repository: Repository = REPOSITORY
) -> None:
    """Show how a model was built, and which executor runs each block."""
    from tidehorn_build.repository import built_models, describe

    chosen = [manifest for manifest in built_models(repository) if name in (None, manifest.name)]
    if not chosen:
        raise TidehornError(
            f"{repository} has no built model{f' named {name}' if name else 's'}. Run `tidehorn build`."
        )
    print(*(describe(repository, manifest) for manifest in chosen), sep="\n\n")


@app.command()
def serve(
    repository: Repository = REPOSITORY,
    host: Annotated[str, Option(help="The address to listen on. The server has no authentication.")] = "127.0.0.1",
    http_port: Annotated[int, _port("HTTP")] = 8000,
    grpc_port: Annotated[int, _port("gRPC")] = 8001,
    metrics_port: Annotated[int, _port("Prometheus metrics")] = 8002,
) -> None:
    """Build what models.toml lists and is missing, and serve the repository until Ctrl-C."""
    from tidehorn_build.repository import build_listed, built_models
    from tidehorn_build.server import supervising

    build_listed(repository)
    with (
        suppress(KeyboardInterrupt),
        closing(supervising(repository, host, (http_port, grpc_port, metrics_port))) as starts,
    ):
        for server in starts:
            lines = [f"Ready. gRPC {server.grpc}, HTTP http://{server.http}, metrics http://{server.metrics}/metrics"]
            for manifest in built_models(repository):
                command = "transcribe FILE" if manifest.speech else "generate PROMPT"
                lines.append(f"  tidehorn {command} --model {manifest.name} --url {server.grpc}")
            print(*lines, sep="\n", flush=True)


@app.command()
def gateway(
    url: GrpcUrl = "127.0.0.1:8001",
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _port("HTTP")] = 8080,
    api_key: Annotated[str | None, Option(envvar="TIDEHORN_API_KEY", help="The key that callers must send.")] = None,
) -> None:
    """Serve the OpenAI API in front of Triton, and a page to try the models on."""
    if url.startswith("http"):
        raise TidehornError("The gateway calls Triton over gRPC: give --url as HOST:PORT, by default port 8001.")
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart"))):
        raise TidehornError("The gateway needs Tidehorn's `gateway` extra: pip install '.[gateway]'")
    import uvicorn

    from tidehorn_client.gateway.app import make_app

    # Clients and balancers must drop an idle connection first, or a request can meet one that is being closed.
    uvicorn.run(
        make_app(url, api_key),
        host=host,
        port=port,
        access_log=False,
        timeout_graceful_shutdown=10,
        timeout_keep_alive=620,
    )


@app.command()
def transcribe(
    paths: Annotated[list[Path], Argument(metavar="FILE...", help="Audio or video files, or folders of them.")],
    model: Annotated[str | None, Option(help="Needed only if the server has several speech models.")] = None,
    url: Url = "127.0.0.1:8001",
    kind: Annotated[Literal["txt", "json", "srt", "vtt", "tsv"], Option("--format")] = "txt",
    output_dir: Annotated[Path | None, Option(help="Write a file for each input here, and print nothing.")] = None,
    language: Annotated[str | None, Option(help="A code such as de. By default it is detected.")] = None,
    task: Annotated[Literal["transcribe", "translate"], Option(help="Translation is into English.")] = "transcribe",
    prompt: Annotated[str | None, Option(help="Names and terms to expect, or text in the style wanted.")] = None,
    words: Annotated[bool, Option("--words", help="Time each word.")] = False,
    beam_width: Annotated[int, Option(min=1, max=2**31 - 1)] = 1,
    sequential: Annotated[bool, Option("--sequential", help="Give each window the text before it. Slower.")] = False,
    skip_silence: Annotated[bool, Option(help="Leave out what has no speech. Turn it off for songs.")] = True,
    lora: Lora = None,
    jobs: Annotated[int, Option(help="Files in flight at once.", min=1)] = 16,
) -> None:
    """Print or save what is said in each file."""
    import asyncio

    from tidehorn_client import batch

    names = batch.find(paths)
    if len(names) > 1 and not output_dir and kind not in ("txt", "json"):
        raise TidehornError(f"One {kind} file holds one recording. Give --output-dir for these {len(names)}.")
    work = batch.transcribe_files(
        names, url, model, kind, output_dir, jobs,
        language=language, task=task, prompt=prompt, beam_width=beam_width, sequential=sequential,
        lora_name=lora, skip_silence=skip_silence,
        timestamps="word" if words else "none" if kind == "txt" else "segment",
    )  # fmt: skip
    raise typer.Exit(not asyncio.run(work))


def _prompt(text: str, chat: bool) -> str | list[dict[str, str]]:
    return [{"role": "user", "content": text}] if chat else text


@app.command()
def generate(
    prompt: Annotated[str, Argument(help="The text to continue, or - to read it from standard input.")],
    chat: Annotated[bool, Option("--chat", help="Send it as a user's message, in the model's chat format.")] = False,
    model: Annotated[str | None, Option(help="Needed only if the server has several text models.")] = None,
    url: Url = "127.0.0.1:8001",
    max_tokens: Annotated[int, Option(min=1, max=2**31 - 1)] = 512,
    temperature: Annotated[float, Option(help="0 takes the likeliest token.")] = 0,
    seed: Annotated[int | None, Option(min=0, max=2**64 - 1)] = None,
    lora: Lora = None,
) -> None:
    """Stream a model's text to the terminal."""
    from tidehorn_client import Client

    given = _prompt(sys.stdin.read() if prompt == "-" else prompt, chat)
    with Client(url) as client:
        for piece in client.stream(
            given, model, max_tokens=max_tokens, temperature=temperature, seed=seed, lora_name=lora
        ):
            print(printable(piece.text), end="", flush=True)
    print()


@app.command()
def load_test(
    model: Annotated[str, Option(help="A speech or text model.")],
    url: GrpcUrl = "127.0.0.1:8001",
    concurrency: Annotated[list[int] | None, Option(min=1, help="Repeat it. By default 1, 4, 16 and 64.")] = None,
    rounds: Annotated[int, Option(min=1, help="Requests for each client, in each of three windows.")] = 3,
    audio: Annotated[Path | None, Option(help="For speech. By default a clip of three seconds.")] = None,
    words: Annotated[int, Option(min=1, max=10_000, help="In each prompt.")] = 100,
    max_tokens: Annotated[int, Option(min=1, max=2**31 - 1, help="In each reply.")] = 128,
    output: Annotated[Path, Option(help="The folder for the plot, the inputs and the reports.")] = Path("load-test"),
) -> None:
    """Run perf_analyzer over a range of concurrency, print a table, and plot latency against throughput."""
    if not (shutil.which("perf_analyzer") and find_spec("matplotlib")):
        raise TidehornError("This needs matplotlib, and perf_analyzer on PATH: pip install matplotlib perf-analyzer")
    from tidehorn_client import load_test

    clip = (audio or files("tidehorn_build").joinpath("demo.flac")).read_bytes()
    points = load_test.tabulate(model, url, clip, words, max_tokens, concurrency or [1, 4, 16, 64], rounds, output)
    load_test.plot(points, model, output / "latency.png")
    print(f"The plot is {output / 'latency.png'}", file=sys.stderr)


@app.command()
def demo(repository: Repository = REPOSITORY) -> None:
    """Serve the repository on free ports, try each model once, and stop."""
    from tidehorn_build.repository import build_listed, built_models
    from tidehorn_build.server import serving
    from tidehorn_client import Client

    build_listed(repository)
    with serving(repository) as server, Client(server.grpc) as client:
        for manifest in built_models(repository):
            if manifest.text:
                prompt = _prompt(
                    "What is a tide?", chat=bool(manifest.text.chat_template or manifest.text.chatglm_version)
                )
                print(f"{manifest.name} wrote: {client.generate(prompt, manifest.name, max_tokens=40).text}")
            else:
                clip = files("tidehorn_build").joinpath("demo.flac").read_bytes()
                print(f"{manifest.name} heard: {client.transcribe(clip, manifest.name).text}")


def main() -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:  # each cleans up as Ctrl-C does
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # but nohup is obeyed
            signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="tidehorn")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. Building and serving need Python 3.12, and there: pip install '.[triton]'")
    except (TidehornError, ServerError, OSError, UnicodeError) as error:
        sys.exit(f"error: {error}")
