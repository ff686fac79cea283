"""Finds a data set's files: in the folder that NNKERNELS_DATA names, in the cache, or online."""

import gzip
import hashlib
import os
import tarfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pooch

from nnkernels.atomic import replacing


class DataUnavailable(FileNotFoundError):
    """A data set that is not on this machine, and could not be downloaded."""


@dataclass(frozen=True)
class Source:
    """Files in `folder`, which lie under `url` or, given `archive_checksum`, in the tar file there.

    Checksums read "algorithm:digest". A .gz file's is of its contents, since mirrors re-compress.
    """

    folder: str
    url: str
    checksums: Mapping[str, str]
    archive_checksum: str | None = None
    online_name: str = ""  # of its only file, if that differs

    def read(self, names: Sequence[str]) -> list[bytes]:
        missing = [name for name in names if not self.path(name).exists()]
        try:
            for name in missing:
                self._download(name)
        except OSError as error:
            raise DataUnavailable(self._instructions(missing, error)) from None
        return [self._checked(self.path(name)) for name in names]

    def _folders(self) -> list[Path]:
        """Where to look. Downloads go to the last, so the user's own folder is never written."""
        given = os.environ.get("NNKERNELS_DATA")
        roots = [*([Path(given).expanduser()] if given else []), pooch.os_cache("nnkernels")]
        return [root / self.folder for root in roots]

    def path(self, name: str) -> Path:
        paths = [folder / name for folder in self._folders()]
        return next((path for path in paths if path.exists()), paths[-1])

    def _download(self, name: str) -> None:
        cache = self._folders()[-1]
        if self.archive_checksum is None:
            pooch.retrieve(
                self.url + (self.online_name or name), None, name, cache, progressbar=True
            )
            try:
                self._checked(cache / name)
            except ValueError:
                (cache / name).unlink()
                raise OSError(f"the {name} that arrived has the wrong checksum") from None
            return
        archive = pooch.retrieve(self.url, self.archive_checksum, path=cache, progressbar=True)
        with tarfile.open(archive) as tar:
            member = tar.extractfile(f"{self.folder}/{name}")
            assert member is not None
            with replacing(cache / name) as draft:
                draft.write_bytes(member.read())

    def _checked(self, path: Path) -> bytes:
        damaged = f"{path} is damaged, or another file. Replace it with a copy from {self.url}"
        try:
            contents = (
                gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            )
        except gzip.BadGzipFile, EOFError, zlib.error:
            raise ValueError(damaged) from None
        algorithm, digest = self.checksums[path.name].split(":")
        if hashlib.new(algorithm, contents, usedforsecurity=False).hexdigest() != digest:
            raise ValueError(damaged)
        return contents

    def _instructions(self, names: Sequence[str], error: OSError) -> str:
        return (
            f"Could not download {self.folder} ({type(error).__name__}: {str(error)[:100]}). "
            f"Get {', '.join(names)} from {self.url}{self.online_name} and put them in "
            f"{' or '.join(map(str, self._folders()))}, or in the subfolder {self.folder} of a "
            "folder that you name in NNKERNELS_DATA."
        )
