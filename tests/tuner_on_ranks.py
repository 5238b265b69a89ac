"""Rank 0 tunes, and a rank takes its choice only on the same machine. layouts.py runs this."""

import json
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from rlkern import tuner
from rlkern.kernels.head import routes
from rlkern.kernels.head.routes import Route, Shape

CPU, SHAPE = torch.device("cpu"), Shape(16, 131)
WINNER = Route("triton", routes.DEFAULT_TILE, tokens=True)


def start(machines, stored=None):
    """Each rank has a cache of its own, as on separate hosts. Gives its route and its tunings."""
    measured = []
    tuner.measure = lambda *_: measured.append(1) or tuner.Report(WINNER, {}, True)

    def kept(compute, valid):
        return stored if stored and valid(stored) else json.loads(json.dumps(compute()))

    with tempfile.TemporaryDirectory() as home:
        routes.cache_folder = lambda device: Path(home, machines[dist.get_rank()])
        routes.pin(SHAPE, Route("left over"))
        tuner.start(CPU, SHAPE, kept=kept)
    return routes._PINNED[SHAPE], len(measured)


def check():
    """It replaces parts of the tuner for the rest of the process."""
    os.environ.pop("RLKERN_TUNE", None)
    rank, tuner.candidates = dist.get_rank(), lambda *_: [WINNER]
    assert start("aa") == [(WINNER, 1), (WINNER, 0)][rank]
    assert start("ab") == [(WINNER, 1), (None, 0)][rank]
    # A resumed run: if either rank can keep the stored choice, none may wait for a broadcast.
    stored = {"machine": "b", "route": ["cuda"]}
    assert start("ab", stored) == [(None, 0), (Route("cuda"), 0)][rank]
    assert start("aa", stored) == [(WINNER, 1), (WINNER, 0)][rank]
