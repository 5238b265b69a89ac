"""Writes the versions that pip would install today: `resolve.py OUTPUT REQUIREMENT...`."""

import json
import subprocess
import sys
from pathlib import Path

output, *requirements = sys.argv[1:]
command = ["pip", "install", "--quiet", "--dry-run", "--ignore-installed", "--report=-"]
report = json.loads(subprocess.check_output([sys.executable, "-m", *command, *requirements]))
packages = [item["metadata"] for item in report["install"] if not item["is_direct"]]
# A local label, such as torch's +cpu, names a build that only one index has.
pins = [f"{package['name'].lower()}=={package['version'].split('+')[0]}" for package in packages]
Path(output).write_text("\n".join(["# Written by `make lock`.", *sorted(pins)]) + "\n")
