"""Other libraries' models as Q-functions. None is imported here: whoever holds such a model has loaded it."""

import dataclasses
import sys
from functools import partial
from typing import Any

import numpy as np

from jfqi._base import Array, InputError
from jfqi._base.loops import in_padded_blocks
from jfqi._fqi.functions import HasQFunction, QFunction, as_q_function
from jfqi._model.labels import Labels


def as_candidate(name: str, model: Any, labels: Labels) -> QFunction:
    """Whatever `candidates` takes, for a log with these labels."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if torch is not None and isinstance(model, torch.nn.Module):
        return QFunction(partial(_call_torch, name, torch, model))
    if hasattr(model, "predict_value"):
        if model.get_action_type().name != "DISCRETE" or model.action_size is None:
            raise InputError(f"{name} must be a d3rlpy algorithm with discrete actions that is built or fitted.")
        return QFunction(partial(_call_d3rlpy, model))
    if hasattr(model, "feature_names_in_"):
        return QFunction(
            partial(_call_by_name, model), dataclasses.replace(labels, features=(*model.feature_names_in_,))
        )
    return as_q_function(name, model if isinstance(model, HasQFunction) else getattr(model, "predict", model))


def _call_by_name(estimator: Any, states: Array) -> Array:
    import polars

    return estimator.predict(polars.DataFrame(states, list(estimator.feature_names_in_), orient="row"))


def _call_d3rlpy(algorithm: Any, states: Array) -> Array:
    """Its `predict` gives actions, and `predict_value` one action's value."""
    observations = states.reshape(len(states), *algorithm.observation_shape)
    actions = [np.full(len(states), action) for action in range(algorithm.action_size)]
    return np.column_stack([algorithm.predict_value(observations, action) for action in actions])


def _call_torch(name: str, torch: Any, module: Any, states: Array) -> Array:
    """On the module's device and in its precision, with dropout off. Its training flags are put back."""
    tensors = list(module.parameters())
    rows = len(states)
    if isinstance(module, torch.jit.ScriptModule) and not tensors:
        # Freezing turns the parameters into constants.
        tensors = [node.output().toIValue() for node in module.graph.findAllNodes("prim::Constant")]
    if hasattr(module, "range_constraints"):
        # An exported module states its input, whose length is fixed or lies in a range.
        tensors.insert(0, module.graph.find_nodes(op="placeholder")[0].meta["val"])
        rows = tensors[0].shape[0]
        if isinstance(rows, torch.SymInt):
            limits = module.range_constraints[rows.node.expr]
            rows = int(min(max(len(states), limits.lower), limits.upper))
    like = next(
        (tensor for tensor in tensors if torch.is_tensor(tensor) and tensor.is_floating_point()), torch.empty(0)
    )

    def call(block: Array) -> Array:
        inputs = torch.as_tensor(block).to(like.device, like.dtype if block.ndim == 2 else torch.int64)
        try:
            output = module(inputs)
        except (RuntimeError, AssertionError, IndexError) as error:
            raise InputError(f"{name} fails on states of shape {tuple(inputs.shape)}: {error}") from error
        if not torch.is_tensor(output):
            raise InputError(f"{name} returns a {type(output).__name__}, but must return one tensor [m, A].")
        return output.cpu().double().numpy()

    # An exported module refuses `eval`, and a frozen one has no flags.
    training = [part for part in module.modules() if getattr(part, "training", False)]
    try:
        for part in training:
            part.training = False
        with torch.no_grad():
            values = in_padded_blocks(call, rows, states)
            is_graph = isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule)
            # Among other neighbours, since batch normalisation in training depends on them.
            again = in_padded_blocks(call, rows, states[:128:2]) if is_graph else values[::2]
    finally:
        for part in training:
            part.training = True
    if not np.allclose(again, values[::2][: len(again)], rtol=1e-3, equal_nan=True):
        raise InputError(f"{name} gives one state different values. Call its eval() before you export or trace it.")
    return values
