import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from feedline.image._synthetic import write_photos
from tests.video.layouts import write_kinetics, write_lerobot

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HEAVY = re.compile(r"^(import|from) (accelerate|lightning|transformers|trl|jax|paddle)\b", re.MULTILINE)


def script(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def cases():
    for page in filter(script, PAGES):
        frameworks = {match[2] for match in HEAVY.finditer(script(page))}
        marks = [pytest.mark.heavy] if frameworks else []
        if missing := sorted(name for name in frameworks if not importlib.util.find_spec(name)):
            marks.append(pytest.mark.skip(reason=f"needs {', '.join(missing)}"))
        yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(cases()))
def test_a_pages_examples_run(page, tmp_path):
    write_photos(tmp_path / "photos", 24, classes=3)
    if "lerobot" in script(page):
        write_lerobot(tmp_path / "lerobot")
        write_kinetics(tmp_path / "kinetics")
    (tmp_path / "page.py").write_text(script(page))
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor and target.is_file() else []
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        if not target.exists() or (anchor and anchor not in anchors):
            broken.append(f"{path}#{anchor}")
    assert not broken
