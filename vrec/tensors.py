"""Named tensors, the one form in which rows, weights and stage outputs travel."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

type Tensors = dict[str, Tensor]

PAD = -1
"""Fills the unused places of histories, token lists and rankings."""


def row_count(table: Tensors) -> int:
    return len(next(iter(table.values())))


def take(table: Tensors, index: Tensor | slice) -> Tensors:
    return {name: column[index] for name, column in table.items()}


def evenly_spaced(table: Tensors, most: int) -> Tensors:
    count = row_count(table)
    return take(table, torch.linspace(0, count - 1, min(count, most), dtype=torch.float64).round().long())


def sections(tables: dict[str, Tensors]) -> Tensors:
    """Several tables as one, under the names `table/column`."""
    return {f"{name}/{key}": value for name, table in tables.items() for key, value in table.items()}


def section(tensors: Tensors, name: str) -> Tensors:
    """One of the tables in `sections`."""
    return {key.partition("/")[2]: value for key, value in tensors.items() if key.startswith(f"{name}/")}


def lines_of(matrix: Tensor, index: Tensor) -> Tensor:
    """`matrix[index]`. On a CPU this form's backward pass is the fastest, and is repeatable."""
    width = matrix.shape[1]
    return matrix.gather(0, index.reshape(-1, 1).expand(-1, width)).view(*index.shape, width)


def moved(table: Tensors, device: torch.device | str) -> Tensors:
    return {name: column.to(device) for name, column in table.items()}


def concatenated(tables: list[Tensors]) -> Tensors:
    return {name: torch.cat([table[name] for table in tables]) for name in tables[0]}


def stacked_rows(splits: list[Tensors]) -> Tensors:
    """The histories and targets of several splits as one table; their longest histories may differ."""
    longest = max(split["history"].shape[1] for split in splits)
    histories = [
        F.pad(split["history"], (longest - split["history"].shape[1], 0), value=PAD) for split in splits
    ]
    return {"history": torch.cat(histories), "target": torch.cat([split["target"] for split in splits])}


def load_weights(module: nn.Module, weights: Tensors) -> None:
    """Copy each weight into the parameter of that name; other parameters keep their values."""
    with torch.no_grad():
        for name, value in weights.items():
            module.get_parameter(name).copy_(value)


def sharing_copy[Module: nn.Module](module: Module) -> Module:
    """A copy with the same parameters and buffers, rather than equal ones."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})
