"""Unpack a hash-pinned source archive from pip's configured index: `unpack_sdist.py REQUIREMENTS_FILE DIRECTORY`.

`pip download` would run the archive's build backend, so this calls pip's finder and downloader directly. They are not
a public API, which is why the `installer` dependency group pins pip.
"""

import sys
from optparse import Values

from pip._internal.commands.download import DownloadCommand
from pip._internal.network.download import Downloader
from pip._internal.operations.prepare import unpack_url


class UnpackCommand(DownloadCommand):
    def run(self, options: Values, args: list[str]) -> int:
        options.editables = []  # get_requirements reads it, but `download` has no such option
        session = self.get_default_session(options)
        finder = self._build_package_finder(options, session)
        (requirement,) = self.get_requirements(args, options, finder, session)
        candidate = finder.find_requirement(requirement, upgrade=False)
        assert candidate is not None  # None means "already installed", which only pip's resolver can report
        hashes = requirement.hashes(trust_internet=False)
        unpack_url(candidate.link, options.download_dir, Downloader(session, "off"), self.verbosity, hashes=hashes)
        return 0


if __name__ == "__main__":
    requirements_file, output_directory = sys.argv[1:]
    arguments = ["--quiet", "--no-binary=:all:", "--requirement", requirements_file, "--dest", output_directory]
    sys.exit(UnpackCommand("unpack", "Unpack a source archive.").main(arguments))
