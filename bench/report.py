"""The results of compare.py as a Markdown table, JSON and an SVG chart."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path


@dataclass
class Result:
    name: str
    label: str
    in_mean: bool
    weft_runs: list[float]
    torch_runs: list[float]
    torch_settings: str
    torch_trials: dict[str, float]
    torch_failures: dict[str, str]
    limit: float
    weft_mib: float
    torch_mib: float
    jax_runs: list[float]
    gemm_dtype: str = ""

    @property
    def weft(self) -> float:
        return statistics.median(self.weft_runs)

    @property
    def torch(self) -> float:
        return statistics.median(self.torch_runs)

    @property
    def ratio(self) -> float:
        return self.weft / self.torch

    @property
    def jax(self) -> float:
        """Zero where it didn't run."""
        return statistics.median(self.jax_runs or [0])


@dataclass
class Report:
    machine: str
    gemm_gflops: dict[str, float] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)

    def mean_ratios(self) -> list[float]:
        """To the faster peer of each row."""
        return [r.weft / max(r.torch, r.jax) for r in self.results if r.in_mean]

    def like_for_like(self) -> list[Result]:
        return [result for result in self.results if not result.gemm_dtype]

    def eight_bit_table(self) -> list[str]:
        in_bf16 = {result.label: result.weft for result in self.like_for_like()}
        rows = [
            f"| {r.label} | {r.gemm_dtype} | {r.weft:,.0f} "
            f"| {f'{r.weft / in_bf16[r.label]:.2f}x' if r.label in in_bf16 else ''} | {r.ratio:.2f}x | {r.weft_mib:,.0f} |"
            for r in self.results
            if r.gemm_dtype
        ]
        head = "| Work | Products | weft, tokens/s | Over weft's bf16 | Over PyTorch's bf16 | weft, MiB |"
        return [head, "|---|---|--:|--:|--:|--:|", *rows, ""] if rows else []

    def markdown(self) -> str:
        lines = [
            "| Work | weft, tokens/s | PyTorch | Ratio | Of the GEMM limit | weft, MiB | PyTorch | PyTorch's best |",
            "|---|--:|--:|--:|--:|--:|--:|---|",
        ]
        for r in self.like_for_like():
            peers, ratio = f"{r.torch:,.0f}", f"{r.ratio:.2f}x"
            if r.jax:
                peers, ratio = f"{peers} (JAX: {r.jax:,.0f})", f"{ratio} ({r.weft / r.jax:.2f}x)"
            lines.append(
                f"| {r.label} | {r.weft:,.0f} | {peers} | {ratio} | {r.weft / r.limit:.0%} "
                f"| {r.weft_mib:,.0f} | {r.torch_mib:,.0f} | {r.torch_settings} |"
            )
        lines.append("")
        lines += [
            f"On {r.label}, PyTorch failed with {settings}, so its best may be understated."
            for r in self.like_for_like()
            for settings in r.torch_failures
        ]
        if ratios := self.mean_ratios():
            mean = statistics.geometric_mean(ratios)
            lines.append(
                f"Geometric mean of {len(ratios)} rows (not `tiny`, not TCP): **{mean:.2f}x** the faster peer."
            )
        rates = ", ".join(f"{rate:,.0f} GFLOP/s in {dtype}" for dtype, rate in self.gemm_gflops.items())
        return "\n".join([*lines, f"{self.machine}. GEMM limit: {rates}.", "", *self.eight_bit_table()])

    def json(self) -> str:
        ratios = self.mean_ratios()
        rows = [{**asdict(r), "weft": r.weft, "torch": r.torch, "ratio": r.ratio} for r in self.results]
        mean = statistics.geometric_mean(ratios) if ratios else None
        return json.dumps({**asdict(self), "results": rows, "geometric_mean": mean}, indent=2) + "\n"

    def svg(self) -> str:
        """Two bars for each row, as shares of that row's GEMM limit."""
        left, scale, top, pitch = 290, 380, 44, 30
        bottom = top + pitch * len(self.like_for_like())
        weft, torch = "#1f6feb", "#b0b7c0"
        parts = [
            (
                f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + scale + 60}" height="{bottom + 28}" '
                'font-family="sans-serif" font-size="12">'
            ),
            '<rect width="100%" height="100%" fill="white"/>',
            (
                f'<text x="{left}" y="22" font-size="14">Tokens/s as a share of the GEMM limit: '
                f'<tspan fill="{weft}" font-weight="bold">weft</tspan> and '
                '<tspan fill="#7d8590" font-weight="bold">PyTorch</tspan></text>'
            ),
        ]
        for percent in range(0, 101, 25):
            x = left + scale * percent / 100
            parts.append(f'<line x1="{x}" x2="{x}" y1="{top - 6}" y2="{bottom}" stroke="#e1e4e8"/>')
            parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle" fill="#57606a">{percent}%</text>')
        for index, r in enumerate(self.like_for_like()):
            y, ours, theirs = top + pitch * index, scale * r.weft / r.limit, scale * r.torch / r.limit
            parts += [
                f'<text x="{left - 8}" y="{y + 15}" text-anchor="end">{escape(r.label)}</text>',
                f'<rect x="{left}" y="{y}" width="{ours:.1f}" height="12" fill="{weft}"/>',
                f'<rect x="{left}" y="{y + 12}" width="{theirs:.1f}" height="9" fill="{torch}"/>',
                f'<text x="{left + ours + 5:.1f}" y="{y + 10}" font-weight="bold">{r.ratio:.2f}x</text>',
            ]
        return "\n".join([*parts, "</svg>", ""])

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for suffix, text in (("md", self.markdown()), ("json", self.json()), ("svg", self.svg())):
            (folder / f"comparison.{suffix}").write_text(text)
