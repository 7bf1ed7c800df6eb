"""Fetches real projects from the package index. Tests that use it need the `network` mark."""

import subprocess
import sys
import zipfile


def unpack_wheel(requirement, folder):
    """Download the wheel for `requirement` into `folder`, and return where it is unpacked."""
    download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", requirement]
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=folder, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "release")
    return folder / "release"
