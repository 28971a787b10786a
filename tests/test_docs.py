import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest

from keras_fractal.cli import flags, train
from keras_fractal.cli.main import COMMANDS
from keras_fractal.config.network import model_name
from keras_fractal.config.settings import Settings
from tests.helpers import ROOT, photo, write_shapes

PAGES = [ROOT / "README.md", ROOT / "saved_models/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands():
    """The arguments of each `keras-fractal` command that the pages show, in their order and once."""
    text = "\n".join(page.read_text("utf-8").replace("\\\n", "") for page in PAGES)
    lines = re.findall(r"(?:^    |`)(?:\w+=\S+ )*keras-fractal ([^`&\n]+)", text, re.MULTILINE)
    return list(dict.fromkeys(tuple(shlex.split(line, comments=True)) for line in lines if "--help" not in line))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_snippets_run_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.fixture
def best_flags():
    Path("runs/search").mkdir(parents=True)
    Path("runs/search/best.flags").touch()


def test_every_command_has_valid_flags(best_flags):
    parsed = {
        type(flags.parse(importlib.import_module(f"keras_fractal.cli.{name}").Flags, arguments))
        for name, *arguments in commands()
    }
    assert len(parsed) == len(COMMANDS)


def test_no_two_trainings_claim_one_folder(best_flags):
    claims = {}
    for _, *arguments in (command for command in commands() if command[0] == "train"):
        given = flags.parse(train.Flags, arguments)
        settings = Settings(**{name: getattr(given, name) for name in vars(Settings())}).for_plan()
        assert claims.setdefault(given.run_dir or (given.data, model_name(settings)), settings) == settings, arguments


@pytest.mark.usefixtures("png_only")
def test_the_quick_commands_run(cli):
    write_shapes(Path("photos"), 12, ["cat", "dog"], size=8)
    write_shapes(Path("new_photos"), 1, ["cat"], seed=1)
    write_shapes(Path("more_photos"), 12, ["cat", "dog", "fox"], size=8, seed=2)
    photo().save("cat.jpg")
    shutil.copytree(ROOT / "saved_models/cifar10_example", "saved_models/cifar10_example")
    quick = [
        arguments
        for arguments in commands()
        if arguments[0] != "serve" and re.search(r"pets|saved_models/cifar10_example|^summary", " ".join(arguments))
    ]
    assert {arguments[0] for arguments in quick} == {"train", "evaluate", "predict", "export", "summary", "plot"}
    for arguments in quick:
        shrunken = ["--C=2", "--widths=8", "--epochs=2"] if "--data=photos" in arguments else []
        status, output, errors = cli(*arguments, *shrunken)
        assert (status, bool(output)) == (0, True), (arguments, errors)
    assert all(Path(path).is_dir() for path in ("saved_models/pets/2", "saved_models/fractal_pets_column1/1"))
