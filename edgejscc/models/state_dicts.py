"""Select one model's state dict among the tensors of a checkpoint."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import NoReturn

from torch import Tensor

from edgejscc.errors import InputError
from edgejscc.models.torch_archive import TensorTree

State = dict[str, Tensor]
# The buffers that the FLOP counter thop leaves in every module.
PROFILER_BUFFERS = ("total_ops", "total_params")
_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "net")
_AVERAGED_PATTERN = re.compile(
    r"_?(?:(?<![A-Za-z])(?:ema|swa|avg|averaged?|shadow)|EMA|Ema|SWA)(?![a-z])"
)
# Two state dicts are versions of one model if this fraction of their shapes is the same.
_MIN_SHARED_SHAPES = 0.5


class AmbiguousCheckpointError(InputError):
    """A checkpoint has alternative state dicts. `keys` selects each, the conventional one first."""

    def __init__(self, path: Path, keys: list[str]) -> None:
        super().__init__(
            f"{path} holds more than one set of weights, such as raw and averaged ones. Select one "
            f"by appending its key to the file name: {' or '.join(f'{path}:{k}' for k in keys)}"
        )
        self.keys = keys


def split_checkpoint_key(path: Path) -> tuple[Path, str | None]:
    """Split FILE:KEY into the file and the key. The key is None if `path` itself exists."""
    name, _, key = path.name.rpartition(":")
    if name and key and not path.exists() and path.with_name(name).is_file():
        return path.with_name(name), key
    return path, None


def _flatten_tree(tree: TensorTree) -> State:
    state = {name: item for name, item in tree.items() if isinstance(item, Tensor)}
    for name, subtree in _get_subtrees(tree).items():
        state |= {f"{name}.{key}": tensor for key, tensor in _flatten_tree(subtree).items()}
    return state


def _get_subtrees(tree: TensorTree) -> dict[str, TensorTree]:
    return {name: item for name, item in tree.items() if isinstance(item, dict)}


def _group_by_prefix(tree: TensorTree) -> dict[str, TensorTree]:
    """Group the entries that have dotted keys by the first segment of the key."""
    groups: dict[str, TensorTree] = {}
    for key, item in tree.items():
        prefix, _, remainder = key.partition(".")
        if remainder:
            groups.setdefault(prefix, {})[remainder] = item
    return groups


def _has_same_shapes(first: TensorTree, second: TensorTree) -> bool:
    shapes, other_shapes = (
        Counter(tensor.shape for tensor in _flatten_tree(tree).values()) for tree in (first, second)
    )
    shared_count = (shapes & other_shapes).total()
    return shared_count > _MIN_SHARED_SHAPES * max(shapes.total(), other_shapes.total())


def _find_averaged_entries(tree: TensorTree, prefix: str = "") -> list[str]:
    """Return the dotted keys of the subtrees whose names indicate averaged weights."""
    keys = []
    for name, subtree in _get_subtrees(tree).items():
        if _AVERAGED_PATTERN.search(name):
            # A running average of a metric has only scalars.
            keys += [prefix + name] * any(t.ndim for t in _flatten_tree(subtree).values())
        else:
            keys += _find_averaged_entries(subtree, f"{prefix}{name}.")
    return keys


def _raise_ambiguous(path: Path, prefix: str, *choices: list[str]) -> NoReturn:
    keys = [",".join(prefix + name for name in names) for names in choices]
    raise AmbiguousCheckpointError(path, keys)


def _reject_ambiguous(tree: TensorTree, main_key: str | None, path: Path, prefix: str) -> None:
    subtrees, averaged = _get_subtrees(tree), _find_averaged_entries(tree)
    if main_key:
        alternatives = [key for key in averaged if not key.startswith(f"{main_key}.")]
        listed_names = {main_key, *(key.split(".")[0] for key in alternatives)}
        alternatives += [
            name
            for name, subtree in subtrees.items()
            if name not in listed_names and _has_same_shapes(subtree, tree[main_key])
        ]
        if alternatives:
            _raise_ambiguous(path, prefix, [main_key], *([key] for key in alternatives))
    elif averaged and (raw := [n for n in subtrees if not _find_averaged_entries({n: tree[n]})]):
        _raise_ambiguous(path, prefix, raw, averaged)
    # In a flat state dict, "ema" may also be the name of a layer.
    groups = _group_by_prefix(tree)
    for name in filter(_AVERAGED_PATTERN.search, groups):
        for other_name in groups.keys() - {name}:
            if _has_same_shapes(groups[name], groups[other_name]):
                _raise_ambiguous(path, prefix, [other_name], [name])


def _find_state(tree: TensorTree, path: Path, prefix: str) -> State:
    """Return the state dict under a conventional key, or else merge all nested ones."""
    subtrees = _get_subtrees(tree)
    main_key = next((key for key in _NESTING_KEYS if key in subtrees), None)
    _reject_ambiguous(tree, main_key, path, prefix)
    if main_key:
        return _find_state(subtrees[main_key], path, f"{prefix}{main_key}.")
    nested = {
        f"{name.removesuffix('_state_dict')}.{key}": tensor
        for name, subtree in subtrees.items()
        if not all(map(str.isdecimal, subtree))  # a list, such as a history of losses
        for key, tensor in _find_state(subtree, path, f"{prefix}{name}.").items()
    }
    state = nested or {key: item for key, item in tree.items() if key not in subtrees}
    # An averaging wrapper keeps its step count beside the model, which it names "module".
    wrapped = {key: tensor for key, tensor in state.items() if key.startswith("module.")}
    is_wrapped = wrapped and all(state[key].ndim == 0 for key in state.keys() - wrapped.keys())
    return wrapped if is_wrapped else state


def _get_subtree(tree: TensorTree, key: str, path: Path) -> TensorTree:
    for name in key.split("."):
        children = _group_by_prefix(tree) | _get_subtrees(tree)
        if name not in children:
            available = ", ".join(list(children)[:10]) or "none"
            raise InputError(f"{path} has no weights under '{key}'. Available keys: {available}.")
        tree = children[name]
    return tree


def select_state(tree: TensorTree, path: Path, key: str | None = None) -> State:
    """Return one model's tensors by name, without `PROFILER_BUFFERS`.

    Args:
        tree: The content of the file `path`.
        key: The dotted key of the state dict. For one state dict per component, their keys
            separated by commas: "encoder_ema,decoder_ema" loads `encoder` and `decoder`.

    Raises:
        InputError: If there is no state dict, or there are alternatives and `key` selects none.
    """
    if key is None:
        state = _find_state(tree, path, "")
    elif "," not in key:
        state = _find_state(_get_subtree(tree, key, path), path, f"{key}.")
    else:
        state = {}
        for part in key.split(","):
            name = _AVERAGED_PATTERN.sub("", part.rpartition(".")[2]).removesuffix("_state_dict")
            tensors = select_state(tree, path, part)
            state |= {f"{name.strip('_')}.{leaf}": tensor for leaf, tensor in tensors.items()}
    if not state:
        raise InputError(
            f"{path} has no state dict{f' under {key!r}' if key else ''}. Save the weights by "
            "name, with torch.save(model.state_dict(), 'weights.pt')."
        )
    return {n: tensor for n, tensor in state.items() if n.split(".")[-1] not in PROFILER_BUFFERS}
