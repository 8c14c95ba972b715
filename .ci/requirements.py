"""Prints what a stack installs, from pyproject.toml: for `oldest` each lower bound exactly, for `newest` the bounds."""

import re
import sys
from pathlib import Path

import tomllib

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]

for requirement in project["dependencies"] + extras["all"]:
    if ">=" not in requirement:
        sys.exit(f"pyproject.toml: {requirement} needs a lower bound, for the oldest stack to test.")
    print(requirement.replace(">=", "==") if sys.argv[1] == "oldest" else requirement)
for tool in extras["dev"]:
    if sys.argv[1] == "oldest" and tool.startswith("onnx"):
        continue  # its torch cannot export an FFT
    if not tool.startswith(project["name"]):
        print(re.split("[<>=]", tool)[0])  # the newest release that fits the stack
