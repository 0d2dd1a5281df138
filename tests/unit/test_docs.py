"""The manual holds together."""

import re

import pytest
from support.places import ROOT

pytestmark = pytest.mark.quick
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"^ *```.*?```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    def is_broken(path, anchor):
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    assert not [link for link in links if is_broken(*link)]


def test_each_source_file_that_a_page_names_exists():
    sources = [
        path.as_posix()
        for folder in ("ggml_npu", "native", "tests", "benchmarks")
        for path in (ROOT / folder).rglob("*.*")
    ]
    names = {name for page in PAGES for name in re.findall(r"`([\w/]+\.(?:py|c|h))`", prose(page))}
    assert not [name for name in names if not any(path.endswith(f"/{name}") for path in sources)]
