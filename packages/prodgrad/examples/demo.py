"""Fits a radiance field to pictures of solid objects, compositing with prodgrad and with torch.

The field is a grid of alphas and colours. Its alphas are clamped, so that a surface becomes fully
opaque. Such a sample's gradient depends on what it hides, and lets a misplaced surface fade again.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

import prodgrad

GRID, SAMPLES, BATCH = 40, 64, 2048
BALLS = [  # Each has a centre, a radius and a colour.
    ((-0.3, -0.25, -0.1), 0.45, (0.9, 0.25, 0.2)),
    ((0.45, 0.1, -0.2), 0.35, (0.2, 0.45, 0.9)),
    ((-0.05, 0.45, 0.25), 0.3, (0.95, 0.75, 0.15)),
]

Composite = Callable[[Tensor, Tensor], Sequence[Tensor]]


def with_cumprod(values: Tensor, alphas: Tensor) -> Sequence[Tensor]:
    weights = alphas * F.pad(1 - alphas[..., :-1], (1, 0), value=1).cumprod(-1)
    return (weights[..., None] * values).sum(-2), weights.sum(-1), weights


def with_logarithms(values: Tensor, alphas: Tensor) -> Sequence[Tensor]:
    weights = alphas * F.pad(torch.log1p(-alphas[..., :-1]), (1, 0)).cumsum(-1).exp()
    return (weights[..., None] * values).sum(-2), weights.sum(-1), weights


METHODS: dict[str, Composite] = {
    "prodgrad": prodgrad.composite,
    "torch.cumprod": with_cumprod,
    "exp(cumsum(log))": with_logarithms,
}


def camera(azimuth: float, elevation: float, size: int) -> Tensor:
    """(size * size, 2, 3): each pixel's parallel ray, as its middle and its direction."""
    level = torch.tensor([math.cos(azimuth), math.sin(azimuth), 0])
    ahead = -level * math.cos(elevation) - torch.tensor([0, 0, math.sin(elevation)])
    right = torch.tensor([-math.sin(azimuth), math.cos(azimuth), 0])
    pixels = torch.cartesian_prod(*[torch.linspace(-1, 1, size)] * 2)
    middles = pixels @ torch.stack([torch.linalg.cross(ahead, right), right])
    return torch.stack([middles, ahead.expand_as(middles)], 1)


def photograph(rays: Tensor, background: Tensor) -> Tensor:
    """Traces the rays to the nearest striped ball."""
    (middles, ahead), light = rays.unbind(1), F.normalize(torch.tensor([1.0, 0.3, 1]), dim=0)
    pixels, nearest = background, torch.full((len(rays),), torch.inf)
    for centre, radius, colour in BALLS:
        offset = middles - torch.tensor(centre)
        along = (offset * ahead).sum(1)
        depth = -along - (radius**2 - offset.square().sum(1) + along**2).sqrt()  # NaN at a miss.
        normal = (offset + depth[:, None] * ahead) / radius
        shade = (0.7 + 0.3 * normal @ light) * (0.88 + 0.12 * (9 * normal[:, 2]).sin())
        pixels = torch.where(
            (depth < nearest)[:, None], shade[:, None] * torch.tensor(colour), pixels
        )
        nearest = nearest.fmin(depth)
    return pixels


def sample(field: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
    """The colours and alphas along each ray, front to back."""
    points = rays[:, :1] + torch.linspace(-1, 1, SAMPLES)[:, None] * rays[:, 1:]
    samples = F.grid_sample(field, points[None, None], align_corners=True)[0, :, 0]
    # The gradient passes straight through the clamp, so that no sample is stuck at 0 or 1.
    alphas = samples[3].detach().clamp(0, 1) + (samples[3] - samples[3].detach())
    return samples[:3].movedim(0, -1), alphas


def render(composite: Composite, colours: Tensor, alphas: Tensor, background: Tensor) -> Tensor:
    accumulated, opacity, _ = composite(colours, alphas)
    return accumulated + (1 - opacity)[:, None] * background


def fit(composite: Composite, rays: Tensor, steps: int) -> tuple[Tensor, int, float]:
    """The field, the steps before any gradient was NaN, and the ms for compositing both ways."""
    torch.manual_seed(0)
    field = torch.tensor([0.5, 0.5, 0.5, 0.01]).view(1, 4, 1, 1, 1).repeat(1, 1, GRID, GRID, GRID)
    optimiser = torch.optim.Adam([field.requires_grad_()], betas=(0.9, 0.9), eps=1e-6)
    seconds, done = [], 0
    for step in range(steps):
        # Before random colours, fog cannot pass for the background.
        batch, background = rays[torch.randint(len(rays), (BATCH,))], torch.rand(BATCH, 3)
        samples, wanted = sample(field, batch), photograph(batch, background)
        began = time.perf_counter()
        loss = F.mse_loss(render(composite, *samples, background), wanted)
        grads = torch.autograd.grad(loss, samples)
        seconds.append(time.perf_counter() - began)
        if not grads[1].isfinite().all():
            break
        optimiser.zero_grad()
        torch.autograd.backward(samples, grads)
        optimiser.param_groups[0]["lr"] = 0.12 * (1 - step / steps)
        optimiser.step()
        field.detach()[:, :3].clamp_(0, 1)
        field.detach()[:, 3].clamp_(-2, 2)
        done += 1
    return field.detach(), done, 1e3 * statistics.median(seconds)


def save_picture(panels: dict[str, Tensor], size: int, path: Path) -> None:
    picture = Image.new("RGB", (len(panels) * size, size + 22), "white")
    for index, (label, panel) in enumerate(panels.items()):
        pixels = (255 * panel.clamp(0, 1)).round().byte().view(size, size, 3).numpy()
        picture.paste(Image.fromarray(pixels), (index * size, 22))
        ImageDraw.Draw(picture).text((index * size + 4, 3), label, "black", font_size=14)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("build/radiance-field.png"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, but is {args.steps}")
    if args.out.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        parser.error(f"--out must name a .png or .jpg file, but is {args.out}")

    # The golden angle spreads the views evenly over the sphere.
    rays = torch.cat([camera(2.4 * k, math.asin((k + 0.5) / 32 - 1), 64) for k in range(64)])
    size = 200
    unseen = camera(0.6, 0.45, size)
    white = torch.ones(3)
    truth = photograph(unseen, white)
    panels = {"the scene, from a new view": truth}
    print("A fit stops at a NaN. PSNR is of a new view, and ms are for compositing a batch.")
    print(f"{'':18} {'steps':>6} {'PSNR':>6} {'alphas of 1':>12} {'ms':>6}")
    for name, composite in METHODS.items():
        field, done, ms = fit(composite, rays, args.steps)
        colours, alphas = sample(field, unseen)
        pixels = render(composite, colours, alphas, white)
        psnr = -10 * F.mse_loss(pixels, truth).log10()
        print(f"{name:18} {done:6} {psnr:6.1f} {int((alphas == 1).sum()):12} {ms:6.2f}")
        outcome = f"{psnr:.1f} dB" if done == args.steps else f"NaN at {done}"
        panels[f"{name}, {outcome}"] = pixels
    save_picture(panels, size, args.out)
    print(f"Saved {args.out}")


if __name__ == "__main__":
    main()
