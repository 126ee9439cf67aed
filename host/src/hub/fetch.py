"""Prints where a file from the Hub is cached, or a problem that can follow its name, with status 2."""

import hashlib
import sys
from pathlib import Path
from typing import NoReturn
from urllib.parse import unquote


def refuse(problem: str) -> NoReturn:
    print(" ".join(problem.split()))
    sys.exit(2)


def fetch(repository: str, revision: str, file: str, pin: str, most_bytes: int) -> str:
    try:
        import huggingface_hub as hub
    except ImportError:
        refuse(f"needs huggingface_hub; run `{sys.executable} -m pip install huggingface_hub`")

    def check_size(size: int) -> None:
        if size > most_bytes:
            refuse(
                f"is too large: it has {size} bytes, over the limit file_bytes = {most_bytes}; "
                "if you trust the hook, raise that under [limits]"
            )

    def digest(path: str) -> str:
        check_size(Path(path).stat().st_size)
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()

    # The pin says all there is to know, so a job's ranks needn't each ask the Hub.
    cached = hub.try_to_load_from_cache(repository, file, revision=revision)
    if isinstance(cached, str) and digest(cached) == pin:
        return cached
    url = hub.hf_hub_url(repository, file, revision=revision)
    check_size(hub.get_hf_file_metadata(url).size or 0)
    is_stale = isinstance(cached, str)
    path = hub.hf_hub_download(repository, file, revision=revision, force_download=is_stale)
    if (found := digest(path)) != pin:
        refuse(
            f"has the sha256 {found}, not {pin}; name the pinned revision, "
            "or if you trust this one, pin its digest"
        )
    return path


def main() -> None:
    repository, revision, file, pin, most_bytes = sys.argv[1:]
    try:
        print(fetch(repository, unquote(revision), file, pin, int(most_bytes)))
    except Exception as error:
        refuse(
            f"can't be fetched ({type(error).__name__}: {error}); check the name, the network "
            "and your login, or download the file yourself"
        )


if __name__ == "__main__":
    main()
