"""The manual's links lead somewhere."""

import re
from pathlib import Path


def prose(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page: Path) -> set[str]:
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_names_a_file_and_a_heading_that_exist(repository: Path) -> None:
    broken = []
    for page in [repository / "README.md", *repository.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https:)([^)]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_readme_lists_every_page(repository: Path) -> None:
    index = (repository / "README.md").read_text().partition("## Documentation")[2]
    pages = [page.name for page in repository.glob("docs/*.md")]
    assert not [name for name in pages if f"(docs/{name})" not in index]
