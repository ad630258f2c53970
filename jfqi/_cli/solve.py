"""`jfqi solve`: the optimal policy of a model file."""

import argparse

from jfqi._base.errors import quoted
from jfqi._cli.inputs import MODEL, add_gamma, add_reading_options, load_model
from jfqi._cli.policy import add_output_options, labelled, present, require_writable
from jfqi._planning.planning import solve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a table of state, action, next state, probability and reward")
    add_gamma(parser)
    add_output_options(parser, "the policy")
    add_reading_options(parser, MODEL)


def run(arguments: argparse.Namespace) -> None:
    require_writable(arguments.out, arguments.model)
    model = load_model(arguments)
    solution = solve(model)
    terminal = [model.states[state] for state in model.terminal.nonzero()[0]]
    start = "the model's start" if arguments.start is None else f"state {arguments.start}"
    if arguments.start is None and (model.start[~model.terminal] == model.start.max()).all():
        start = "a uniform start"
    facts = {
        "states": f"{model.num_states:,}",
        "terminal states": terminal and f"{len(terminal):,}, which have no action: {quoted(terminal, 5)}",
        "actions": f"{model.num_actions:,}",
        "unused columns": quoted(model.unused_columns),
        "optimal value": f"{solution.value:.10g} from {start}, at gamma {arguments.gamma:.10g}",
    }
    data = {
        "states": model.num_states,
        "terminal_states": len(terminal),
        "actions": model.num_actions,
        "unused_columns": model.unused_columns,
        "gamma": arguments.gamma,
        "value": solution.value,
    }
    policy = labelled(model.labels, solution.policy, solution.v, ~model.terminal)
    present(arguments, policy, [(heading, str(text)) for heading, text in facts.items() if text], data)
