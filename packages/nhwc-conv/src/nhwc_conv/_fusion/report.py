"""What `fuse` did, and did not do."""

from dataclasses import dataclass, field


class FusionWarning(UserWarning):
    """Part of a model could not be traced or fused. It still runs, on torch's own ops."""


@dataclass
class FusionReport:
    """Each key is a module's name in the model, which for the model itself is ""."""

    fused: dict[str, str] = field(default_factory=dict)
    """For a convolution, its chain, such as "conv -> norm -> add -> relu"."""

    unfused: dict[str, str] = field(default_factory=dict)
    """For a convolution, why it has no chain, or why that ends early."""

    untraced: dict[str, str] = field(default_factory=dict)
    """For a module with convolutions in it, why it keeps its `forward`. Its parts may be fused."""

    needs_channels_last: str | None = None
    """If a contiguous input is transposed around every fused call, and not just once: why."""

    def __str__(self) -> str:
        lines = [f"Fused {len(self.fused)} convolutions."]
        lines += [
            f"Not traced: {name or 'the model'}: {why}" for name, why in self.untraced.items()
        ]
        lines += [
            f"Not fully fused: {name or 'the model'}: {why}" for name, why in self.unfused.items()
        ]
        if self.fused and self.needs_channels_last:
            lines.append(f"Only channels_last input runs at full speed: {self.needs_channels_last}")
        return "\n".join(lines)
