"""The manual names what exists, and its examples run."""

import asyncio
import re
import runpy
from pathlib import Path

import pytest

from paidup.findings.kinds import REPAIRS, SUBJECTS, FindingKind
from paidup.infra.settings import ServeSettings
from tests.support.client import TOKEN

ROOT = Path(__file__).parents[1]
PAGES = [path for pattern in ("*.md", "examples/*.md", "docs/*.md") for path in sorted(ROOT.glob(pattern))]


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_generated_pages_are_current():
    generated = runpy.run_path(str(ROOT / "scripts" / "reference.py"))["pages"]()
    stale = [name for name, text in generated.items() if page(name) != text]
    assert stale == [], "run scripts/generate-docs"


def test_the_index_lists_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)\)", page("README.md")))
    assert linked | {"README.md"} == {path.name for path in (ROOT / "docs").glob("*.md")}


def test_the_settings_page_lists_exactly_the_settings():
    listed = set(re.findall(r"^\| `([A-Z_]+)` \|", page("settings.md"), re.MULTILINE))
    assert listed == {name.upper() for name in ServeSettings.model_fields}


@pytest.mark.parametrize("kind", list(FindingKind))
def test_every_finding_is_explained_and_has_a_repair(kind):
    assert f"`{kind}`" in page("finding-kinds.md")
    assert REPAIRS[kind]
    assert SUBJECTS[kind]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        text = (path.parent / target if target else path).read_text(errors="replace")
        headings = {
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"#+ (.*)", text)
        }
        assert not anchor or anchor in headings


async def test_the_frontend_example_runs(world):
    example = re.search(r"```python\n(.*?)```", page("api.md"), re.DOTALL)[1]
    names = {
        "address": f"127.0.0.1:{world.app.settings.grpc_port}",
        "token": TOKEN,
        "user_id": "user-1",
        "payment_id": await world.pay(await world.invoice(), webhook=False),
    }
    await asyncio.to_thread(exec, example, names)
    assert names["balance"] == 95
