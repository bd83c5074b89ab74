"""The examples in the manual run, on tiny models. Its commands parse, and its links lead somewhere."""

import ast
import asyncio
import contextlib
import inspect
import re
import shlex
from types import SimpleNamespace

import pytest
import torch
import typer.main
from transformers import AutoModelForCausalLM

from liveweights import Store
from liveweights.cli.commands import app
from tests import families
from tests.quantized import QuantizedVersion
from tests.server.harness import ENVIRONMENT, ROOT, Server
from tests.server.lora import Adapter
from tests.server.test_families import CASES, Weights

PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
# These need several ranks, a bucket or a framework's own environment. They are only compiled here.
ELSEWHERE = {
    "from mbridge import": "tests/megatron",
    "publish(models,": "tests/megatron",
    "GRPOTrainer(": "tests/server/test_adapters_trl.py",
    "from verl.": "3rdparty/verl",
    '"s3://': "tests/store/test_bucket.py",
}
SLOW = {"adapters", "fleets", "models", "nixl", "quantization", "ray"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def server_for(page, request, stack, tmp_path):
    """A server, and a trainer's model for it."""
    a, b = request.getfixturevalue("a"), request.getfixturevalue("b")
    if page == "quantization":
        old, new = (QuantizedVersion(tmp_path / str(seed), "qwen3", seed, "fp8-block") for seed in (0, 1))
        return stack.enter_context(Server(old)), new.bf16_model()
    if page == "models":
        case = CASES["qwen3-vl"]
        return stack.enter_context(Weights(case, 0, tmp_path).serve()), families.build(case.architecture, 1)
    if page == "lora":
        flags = shlex.split(blocks(page, "sh")[0].partition("\\\n")[2])
        return stack.enter_context(Server(a, *flags)), b.model()
    if page == "nixl":
        return stack.enter_context(Server(a, env=request.getfixturevalue("nixl_settings"))), b.model()
    return request.getfixturevalue("tp1"), AutoModelForCausalLM.from_pretrained(b.path)


@pytest.fixture
def nixl_settings(monkeypatch):
    settings = {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    return settings


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW)) for page in PAGES if blocks(page, "python")]
)
def test_the_python_runs(page, request, a, b, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with contextlib.ExitStack() as stack:
        server, model = server_for(page, request, stack, tmp_path)
        others = [request.getfixturevalue("dp2").url] if page == "fleets" else []
        Store(folder := str(tmp_path / "store")).publish(b.tensors, "7")
        given = {
            "model": model,
            "peft_model": Adapter(tmp_path / "adapter", a, 1).model,
            "model_path": a.path,
            "url": server.url,
            "urls": [server.url, *others],
            "folder": folder,
            "steps": 4,
            "optimizer": torch.optim.SGD(model.parameters()),
            "trainer": SimpleNamespace(add_callback=lambda callback: None),
        }
        exec("from liveweights import Publisher", given)
        for block in blocks(page, "python"):
            names = {"HuggingFaceTB/SmolLM2-135M-Instruct": b.path, "HuggingFaceTB/SmolLM2-135M": a.path}
            for name, ours in (names | {"http://127.0.0.1:30000": server.url}).items():
                block = block.replace(name, ours)
            code = compile(block, str(PAGES[page]), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if not any(mark in block for mark in ELSEWHERE):
                with given["Publisher"](given["urls"]) as given["publisher"]:
                    result = eval(code, given)
                    if inspect.iscoroutine(result):
                        asyncio.run(result)
                    given["publisher"].close()


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_parse(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("liveweights "):
            command, words = typer.main.get_command(app), shlex.split(line, comments=True)[1:]
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context(command.name, words)
        elif line.startswith("make "):
            assert re.search(rf"^{line.split()[1]}:", (ROOT / "Makefile").read_text(), re.MULTILINE), line


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path
