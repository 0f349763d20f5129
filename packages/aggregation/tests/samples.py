"""The three ops, as the contract suite takes them."""

import aggregation
from aggregation import reference
from aggregation._window import make_window
from support.spec import Op, Sample


def geometry(kernel_size, stride=1, padding=0, dilation=1, pad_mode="reflect"):
    return dict(locals())


# (N, C, H, W), Cw, geometry.
CASES = {
    "tiny": ((2, 4, 3, 4), 2, geometry((2, 3), stride=(1, 2), padding=1)),
    "typical": ((2, 22, 7, 19), 2, geometry(3, padding=1)),
    "resized": ((3, 12, 9, 6), 4, geometry(3, padding=1)),
    "threaded": ((1, 9, 75, 41), 1, geometry(5, padding=2, pad_mode="circular")),
    "huge": ((1200, 4, 96, 96), 4, geometry(7, padding=3)),
    "case-defaults": ((2, 6, 8, 9), 3, geometry(3)),
    "case-san-7x7": ((2, 16, 7, 7), 2, geometry(7, padding=3)),
    "case-san-14x14": ((2, 16, 14, 14), 2, geometry(7, padding=3, pad_mode="zeros")),
    "case-strided": ((2, 7, 11, 37), 1, geometry((3, 5), (2, 3), (1, 4), pad_mode="replicate")),
    "case-dilated": ((2, 3, 12, 21), 3, geometry((4, 2), 1, (5, 3), (3, 2), "circular")),
    "case-sparse": ((2, 5, 9, 9), 1, geometry(3, 50, 200, 67, "zeros")),
    "case-too-large-to-stage": ((2, 5, 90, 70), 1, geometry(2, (9, 7), 3, 60)),
    "case-one-pixel": ((2, 4, 1, 1), 2, geometry(3, padding=2, pad_mode="replicate")),
    "case-one-column": ((2, 4, 9, 1), 2, geometry((3, 1), padding=(1, 0))),
    "case-many-channels": ((2, 4096, 2, 3), 1, geometry(1)),
    "case-chunks": ((5, 34, 39, 41), 2, geometry(2, padding=1)),
    "case-many-taps": ((2, 2, 22, 23), 1, geometry(21)),
    "sums-window": ((1, 2, 47, 46), 1, geometry(45)),
    "sums-row": ((1, 2, 2, 700), 1, geometry((1, 700), padding=(0, 350), pad_mode="circular")),
    "sums-column": ((1, 2, 700, 2), 1, geometry((700, 1), padding=(350, 0), pad_mode="circular")),
    "sums-corner": ((1, 2, 1, 1), 1, geometry(5, padding=20, pad_mode="replicate")),
    "sums-channels": ((1, 40003, 2, 1), 1, geometry(1)),
    "empty-batch": ((0, 4, 5, 5), 2, geometry(3, padding=1)),
    "empty-channels": ((2, 0, 5, 5), 2, geometry(3, padding=1)),
    "empty-groups": ((2, 0, 5, 5), 0, geometry(3, padding=1)),
    "empty-height": ((2, 4, 0, 5), 2, geometry(3, padding=2, pad_mode="zeros")),
    "empty-width": ((2, 4, 5, 0), 2, geometry(3, padding=2, pad_mode="zeros")),
    "long-batch": ((66000, 1, 1, 2), 1, geometry((1, 2))),
    "long-groups": ((1, 66000, 2, 1), 66000, geometry((2, 1))),
    "long-channels": ((1, 66000, 1, 2), 1, geometry((1, 2))),
    "long-height": ((1, 2, 66000, 2), 1, geometry((3, 1), padding=(1, 0))),
    "long-width": ((1, 2, 2, 66000), 1, geometry((1, 3), padding=(0, 1))),
    "long-taps": ((1, 2, 257, 257), 1, geometry(257)),
}


def weight_shape(shape, groups, options):
    window = make_window(**options)
    height, width = window.output_size(shape[2:])
    return shape[0], groups, window.taps(), height * width


def samples(shapes):
    return {name: Sample(shapes(*case), case[-1]) for name, case in CASES.items()}


OPS = [
    Op(
        function=aggregation.aggregation,
        reference=reference.aggregation,
        unsigned=reference.aggregation,
        module=aggregation.Aggregation,
        tensor_names=("input", "weight"),
        saves=({1}, {0}),
        samples=samples(lambda shape, *rest: (shape, weight_shape(shape, *rest))),
    ),
    Op(
        function=aggregation.subtraction,
        reference=reference.subtraction,
        unsigned=lambda input, **options: reference.subtraction2(input, -input, **options),
        module=aggregation.Subtraction,
        tensor_names=("input",),
        saves=(set(),),
        samples=samples(lambda shape, *_: (shape,)),
    ),
    Op(
        function=aggregation.subtraction2,
        reference=reference.subtraction2,
        unsigned=lambda input2, **others: reference.subtraction2(input2=-input2, **others),
        module=aggregation.Subtraction2,
        tensor_names=("input1", "input2"),
        saves=(set(), set()),
        samples=samples(lambda shape, *_: (shape, shape)),
    ),
]
