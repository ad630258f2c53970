"""Sends small problems down the routes that the search takes for large ones, in many small blocks."""

import dataclasses
from unittest import mock

from jfqi._search import function_class
from jfqi._search.tuning import Screening, Sieving, Tuning

SCREEN = Screening(block=32, tile=32, group=4, patience=2, tensor_cores=False)
SIEVE = Sieving(rank=6, depth=4, step=2, chunk=64, tile=8, block=8, most_kept=0.3)
PLAIN = Tuning(direct=False, rows=16, block=8, tile=16, doubts=4, screening=None, sieving=None)
ROUTES = {
    "direct": dataclasses.replace(PLAIN, direct=True),
    "plain": PLAIN,
    "screened": dataclasses.replace(PLAIN, screening=SCREEN),
    "tensor cores": dataclasses.replace(PLAIN, screening=dataclasses.replace(SCREEN, tensor_cores=True)),
    "sieved": dataclasses.replace(PLAIN, sieving=SIEVE),
    "both": dataclasses.replace(PLAIN, screening=SCREEN, sieving=SIEVE),
}


def route(name):
    """A context in which every search for many targets takes this route."""
    usual = function_class.tune

    def tune(members, targets, *others):
        return ROUTES[name] if targets > 1 else usual(members, targets, *others)

    return mock.patch.object(function_class, "tune", tune)
