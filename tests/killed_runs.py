"""Kills a run with SIGKILL before a chosen change to its folder, and resumes it.

    python -m tests.killed_runs FOLDER STRIDE OPTION...

FOLDER/whole is the unbroken run, and FOLDER/n was killed at change n. Forking saves the imports.
"""

import os
import signal
import sys
import traceback
from itertools import count

from transformers import LlamaForCausalLM, PreTrainedTokenizerFast  # noqa: F401

import rlkern.recipes.hybrid_dpo.stages
import rlkern.train.trainer  # noqa: F401
from rlkern.cli import main

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate")


def forked(output, options, last):
    """Whether the run finished before its change number `last`."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), output
        return status == 0
    changes = count()

    def hook(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in CHANGES) and next(changes) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    try:
        main(["train", *options, f"--output-dir={output}", "--resume"])
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    folder, stride, *given = sys.argv[1:]
    forked(f"{folder}/whole", given, None)
    for change in count(0, int(stride)):
        if forked(f"{folder}/{change}", given, change):
            break
        forked(f"{folder}/{change}", given, None)
