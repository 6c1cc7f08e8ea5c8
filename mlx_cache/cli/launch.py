"""``mlx-cache launch``."""

import argparse
import contextlib
import importlib.util
import itertools
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import replace

from mlx_cache import checks
from mlx_cache.cli import serve_flags
from mlx_cache.cli.agent_server import ServerAddress, listed_name, say, started
from mlx_cache.cli.agents import AGENTS, KEY_VARIABLE, Endpoint, Invocation, rooms
from mlx_cache.cli.serve import warn_of_removal
from mlx_cache.errors import InputError
from mlx_cache.models.loading.models import fetch_model, model_folder, naming_failures, start_mlx
from mlx_cache.sizes import parse_size

_FINDING_FLAGS = ("--model", "--host", "--port", "--api-key")  # they apply to a running server too
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)  # the terminal sends these to the agent too
_MAX_PORT = 65535
# Without these, each new user message would part at the first reply, whose thinking is dropped.
_AGENT_FLAGS = ("--keep-thinking", "--prefill-ahead")
_ENOUGH_ROOM = 22_000  # tokens, for two files of a thousand lines
_PAUSE_S = 5


def run_launch(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.usage = "%(prog)s AGENT [--model MODEL] [--print] [serve's flags] [-- ARGS]"
    parser.add_argument("agent", choices=AGENTS, help="the agent to run, with the ARGS after --")
    parser.add_argument("--print", action="store_true", help="show its command, and start nothing")
    at = [*argv, "--"].index("--")
    args, agent_arguments = serve_flags.parse(parser, argv[:at]), argv[at + 1 :]
    serve_arguments = [word for word in argv[:at] if word != "--print"]
    serve_arguments.remove(args.agent)
    if not 0 <= args.port <= _MAX_PORT:
        raise InputError(f"--port must be from 0 to {_MAX_PORT}")
    if not args.print and shutil.which(args.agent) is None:
        raise InputError(f"there is no program named {args.agent} on PATH. Install it first")
    address = ServerAddress(args.host, args.port or _free_port(), args.api_key)
    if not args.port:
        serve_arguments += ["--port", str(address.port)]
    is_running = address.status() is not None
    if not is_running and args.model is None:
        raise InputError(f"no server is running at {address.url}, so give --model")
    if not is_running:
        serve_arguments += [flag for flag in _AGENT_FLAGS if flag not in serve_arguments]

    def invoke(endpoint: Endpoint) -> Invocation:
        variables, arguments = AGENTS[args.agent](endpoint, agent_arguments)
        return Invocation(variables | _proxy_exemption(address.host), [args.agent, *arguments])

    if args.print:
        endpoint = address.endpoint(args.model) if is_running else _foreseen(address, args)
        print(_shell_command(invoke(endpoint)))
        _warn_of_little_room(args.agent, endpoint)
        if not is_running:
            serve = shlex.join(["mlx-cache", "serve", *serve_arguments])
            say(f"no server is running yet. Start it with: {serve}")
        return 0
    with _Signals() as signals, contextlib.ExitStack() as stack:
        if not is_running:
            if args.disk_limit is not None:  # the server has no terminal in which to pause
                warn_of_removal(args.cache_dir, parse_size(args.disk_limit))
            stack.enter_context(started(address, serve_arguments))
        endpoint = address.endpoint(args.model)
        if is_running:
            _report_running(endpoint, serve_arguments)
        if _warn_of_little_room(args.agent, endpoint) and sys.stderr.isatty():
            say(f"starting it in {_PAUSE_S} seconds, unless you press Ctrl-C")
            time.sleep(_PAUSE_S)  # the agent will take over the screen
        return signals.run(invoke(endpoint))


class _Signals(contextlib.AbstractContextManager["_Signals"]):
    """Ends the command at a signal until the agent runs, and then leaves that to the agent."""

    def __init__(self) -> None:
        self._agent: subprocess.Popen[bytes] | None = None
        numbers = [n for n in (*_FROM_THE_KEYBOARD, signal.SIGHUP) if _is_heeded(n)]
        self._previous = {n: signal.signal(n, self._handle) for n in (*numbers, signal.SIGTERM)}

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def run(self, invocation: Invocation) -> int:
        """Run the agent, and return its exit status as a shell would give it."""
        variables, command = invocation
        try:
            self._agent = subprocess.Popen(command, env=os.environ | variables)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from error
        status = self._agent.wait()
        return status if status >= 0 else 128 - status

    def _handle(self, number: int, frame: object) -> None:
        if self._agent is None:
            raise SystemExit(128 + number)
        if number not in _FROM_THE_KEYBOARD:
            self._agent.send_signal(number)


def _is_heeded(number: int) -> bool:
    return signal.getsignal(number) != signal.SIG_IGN  # as it is not under nohup


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _report_running(endpoint: Endpoint, serve_arguments: list[str]) -> None:
    flags = [word.partition("=")[0] for word in serve_arguments if word.startswith("--")]
    unused = [flag for flag in flags if not any(own.startswith(flag) for own in _FINDING_FLAGS)]
    say(f"using the server that is running at {endpoint.url}, with {endpoint.model}")
    if unused:
        say(f"it keeps the flags that it was started with, so these do nothing: {' '.join(unused)}")


def _warn_of_little_room(agent: str, endpoint: Endpoint) -> bool:
    """Say so if the agent would compact its history too often, and tell whether it would."""
    by_agent, length = rooms(endpoint), endpoint.context_length
    if by_agent[agent] >= _ENOUGH_ROOM:
        return False
    lengths = itertools.count(length // 1000 * 1000, 1000)
    enough = (
        n for n in lengths if rooms(replace(endpoint, context_length=n))[agent] >= _ENOUGH_ROOM
    )
    others = " or ".join(name for name, room in by_agent.items() if room >= _ENOUGH_ROOM)
    say(
        f"a context of {length:,} tokens leaves {agent} about {max(0, by_agent[agent]):,} beyond "
        "its own prompt, so it will compact its history often, and may give up after a large file. "
        f"It needs a context of {next(enough):,}. Choose a model that has one, or raise "
        "--context-length if you have set it. If memory is the limit, take a smaller model or "
        "raise --total-memory." + (f" This context is enough for {others}." if others else "")
    )
    return True


def _foreseen(address: ServerAddress, args: argparse.Namespace) -> Endpoint:
    """Describe a server that has not started. Memory may leave it a shorter context."""
    start_mlx()
    from mlx_cache.models.loading.served import context_length

    length, config = args.context_length, {}
    with naming_failures(args.model):
        if length is None or model_folder(args.model):
            path = fetch_model(args.model, ["config.json"]) / "config.json"
            config = json.loads(path.read_bytes())
        length = context_length(config) if length is None else length
    if not length:
        raise InputError("give --context-length in tokens, or start the server first")
    checks.whole("--context-length", length, minimum=1)
    sees = bool(config.get("vision_config") and importlib.util.find_spec("mlx_vlm"))
    return Endpoint(address.url, listed_name(args.model), length, address.api_key, sees)


def _proxy_exemption(host: str) -> dict[str, str]:
    """Return variables that keep the agent from sending its prompts to the user's proxy."""
    proxies = urllib.request.getproxies_environment()
    hosts = ",".join(filter(None, [proxies.pop("no", None), host]))
    is_needed = proxies.keys() & {"http", "https", "all"} and not hosts.startswith("*,")
    return dict.fromkeys(("NO_PROXY", "no_proxy"), hosts) if is_needed else {}


def _shell_command(invocation: Invocation) -> str:
    """Write the invocation as one shell command. A key from the environment stays there."""
    key = os.environ.get(KEY_VARIABLE) or None
    lines = [
        f'{name}="${KEY_VARIABLE}"' if value == key else f"{name}={shlex.quote(value)}"
        for name, value in invocation.variables.items()
    ]
    return " \\\n".join([*lines, shlex.join(invocation.arguments)])
