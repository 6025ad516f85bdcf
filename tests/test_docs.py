import re
from pathlib import Path

from docs import settings

ROOT = Path(__file__).parent.parent


def test_the_settings_page_is_current():
    assert settings.PAGE.read_text("utf-8") == settings.page(), "run: python docs/settings.py"


def test_every_link_leads_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
