"""constraints/ holds a version of every dependency, and nothing of the machine that wrote it."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.ranks import ROOT


def pins(name):
    lines = (ROOT / "constraints" / name).read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


@pytest.mark.parametrize("name", ["dev.txt", "verl.txt"])
def test_a_lock_holds_only_names_and_public_versions(name):
    assert pins(name)
    assert [pin for pin in pins(name) if not re.fullmatch(r"[\w.-]+==[\w.]+", pin)] == []


def test_the_lock_meets_the_projects_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    locked = {
        canonicalize_name(name): version
        for name, version in (pin.split("==") for pin in pins("dev.txt"))
    }
    wanted, stale = [*project["dependencies"], "rlkern[dev]"], []
    while wanted:
        requirement = Requirement(wanted.pop())
        version = locked.get(canonicalize_name(requirement.name))
        if requirement.name == "rlkern":
            for extra in requirement.extras:
                wanted += project["optional-dependencies"][extra]
        elif version is None or not requirement.specifier.contains(version, prereleases=True):
            stale.append(str(requirement))
    assert stale == [], "run `make lock`"
