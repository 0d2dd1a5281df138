"""--html, as a real browser reads it."""

import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from support.places import qnn_folder

NAME = "<script>document.title = 'ran'</script><img src=x>\x1b[2J"
SHOWN = NAME.partition("\x1b")[0]


class Page(HTMLParser):
    """The browser's tree, after any script has run."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], {}
        browser = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
        if not browser:
            pytest.skip("there is no chromium on PATH; .ci/run installs it")
        options = [
            *("--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"),
            *("--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={path.parent}/profile"),
        ]
        command = [browser, *options, "--dump-dom", path.as_uri()]
        self.feed(
            subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.decode()
        )

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if re.search("src|href", name)]

    def handle_data(self, data):
        if data.strip():
            self.texts.setdefault(self.tags[-1], []).append(data.strip())


@pytest.mark.parametrize(
    ("arguments", "headings", "labels"),
    [
        (["explain", "--cpu-ops", "ROPE"], ["Left on the CPU"], ["QNN-HTP", "ggml's CPU"]),
        (
            ["verify", "--tokens", 4, "-c", 4],
            ["Error by position", "Error by layer"],
            ["KL divergence", "fp16's limit"],
        ),
        (["estimate", "-c", 64], ["Time beside the floor"], ["Memory floor", "Estimated time"]),
    ],
    ids=["explain", "verify", "estimate"],
)
def test_a_page_stands_alone_and_a_models_name_stays_text(
    cli, tiny, tmp_path, arguments, headings, labels
):
    model, path = tmp_path / "<script>.gguf", tmp_path / "my pagé.html"
    model.symlink_to(tiny(layers=1, name=NAME)[0])
    newest = {"qnn_dir": qnn_folder("htp-newest")} if arguments[0] == "estimate" else {}
    result = cli(*arguments, model, "--html", path, **newest)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(SHOWN + "?[2J: ")

    page = Page(path)
    assert not {"script", "img", "link"} & set(page.tags)
    assert page.texts["h1"][0].startswith(SHOWN) and page.texts["title"][0].startswith(SHOWN)
    assert all(link.startswith("#") for link in page.links)
    assert {"Placement by layer", *headings} <= set(page.texts["h2"])
    assert {"MUL_MAT", "ROPE", *labels} <= set(page.texts["text"])  # inside the plots


def test_no_command_loads_the_page_libraries_to_start():
    program = "import sys, ggml_npu.cli; assert not {'jinja2', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
