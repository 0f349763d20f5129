"""Rows are named: cell, steps, batch, inputs, hidden units."""

import steps
import torch
from cases import Network, decaying, dense, packed, padded, per_sample, with_resets
from harness import Group, main

import cudnn_rnn

LSTMS = [
    Network("LSTM", 100, 32, 256, 256, layers=2),
    Network("LSTM", 35, 20, 650, 650, layers=2),
    Network("LSTM", 500, 8, 32, 64),
    Network("LSTM", 200, 32, 128, 256, directions=2),
]
OTHER_CELLS = [
    Network("LSTM", 100, 16, 256, 512, projection=128),
    Network("GRU", 100, 32, 256, 256, layers=2),
    Network("GRU", 500, 8, 32, 64),
    Network("RNN", 200, 32, 128, 256),
]
SHORT, LONG = (Network("LSTM", steps, 8, 32, 64) for steps in (400, 4000))
OTHER_SHAPES = [
    Network("LSTM", 200, 1, 80, 320),
    Network("LSTM", 12, 600, 50, 100),
    Network("GRU", 60, 5, 300, 1000),
    Network("GRU", 150, 48, 7, 20, directions=2),
    Network("LSTM", 50, 16, 128, 128, dtype=torch.float64),
    Network("LSTM", 1, 4, 256, 256),
]
LARGE_GRUS = [Network("GRU", 64, 64, 512, 512), Network("GRU", 50, 48, 320, 768)]
OTHER_PACKED = [
    Network("GRU", 80, 24, 200, 400),
    Network("LSTM", 60, 64, 300, 300),
    Network("GRU", 120, 16, 100, 150, directions=2),
    Network("LSTM", 40, 128, 128, 512),
]
ONE_STEP = [
    Network(cell, 1, batch, units, units)
    for cell in ("GRU", "LSTM")
    for units in (64, 256, 1024)
    for batch in (1, 8, 64)
]
SHORT_CALLS = [
    *map(
        steps.layers,
        [
            Network("GRU", 1, 3, 37, 100),
            Network("LSTM", 1, 21, 80, 333),
            Network("LSTM", 1, 1, 4, 256),
            Network("LSTM", 1, 4, 128, 512, layers=2),
            Network("GRU", 4, 2, 80, 384),
            Network("LSTM", 4, 16, 256, 256),
            Network("LSTM", 16, 1, 80, 512),
            Network("GRU", 16, 8, 128, 128),
            Network("RNN", 1, 8, 256, 256),
            Network("GRU", 1, 8, 256, 256, dtype=torch.bfloat16),
            Network("LSTM", 1, 1, 512, 512, dtype=torch.bfloat16),
        ],
    ),
    steps.batch_first(Network("GRU", 1, 16, 64, 128)),
    steps.batch_first(Network("LSTM", 4, 8, 64, 128)),
    steps.masked(Network("GRU", 1, 8, 64, 64)),
    steps.masked(Network("LSTM", 1, 8, 256, 256)),
    steps.cells(Network("LSTM", 1, 100, 512, 512)),
    steps.cells(Network("GRU", 1, 2000, 48, 128)),
    steps.cells(Network("RNN", 1, 32, 128, 128)),
    steps.trained_cells(Network("GRU", 32, 8, 64, 64)),
    steps.trained_cells(Network("LSTM", 32, 32, 256, 256)),
]

GROUPS = [
    Group("dense LSTM", [*map(dense, LSTMS)], target=1.1),
    Group("GRU, RNN and projected LSTM", [*map(dense, OTHER_CELLS)], target=4),
    Group("packed", [*map(packed, LSTMS + OTHER_CELLS)], target=5),
    Group("resets", [with_resets(Network("GRU", 128, 128, 256, 256))], target=4),
    Group(
        "per-sample gradients",
        [per_sample(Network("LSTM", 128, 32, 100, 100))],
        target=4,
        needs="opacus",
    ),
    Group(
        "long sequences",
        [*(kind(n) for kind in (dense, padded) for n in (SHORT, LONG)), decaying(LONG)],
    ),
    Group("other shapes", [*map(dense, OTHER_SHAPES)]),
    Group("large GRUs", [*map(dense, LARGE_GRUS)]),
    Group("packed, other shapes", [*map(packed, OTHER_PACKED)], target=5),
    Group("one step, layers", [*map(steps.layers, ONE_STEP)], target=1.3),
    Group("one step, layer against cell", [*map(steps.layer_and_cell, ONE_STEP)], target=1),
    Group("one step, cells", [*map(steps.cells, ONE_STEP)]),
    Group("other short calls", SHORT_CALLS),
    Group("call overhead", [dense(Network("GRU", 2, 2, 8, 8))]),
]

if __name__ == "__main__":
    main("cudnn-rnn", cudnn_rnn.build_info(), GROUPS)
