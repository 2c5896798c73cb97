"""HAT-Net (Liu et al., 2024, arXiv 2106.03180): grid attention, then pooled global attention.

Everything is NCHW. Module names are those of the authors' checkpoints.
"""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from hvexport.zoo.base import ReferenceModel, attend

GRIDS = (8, 7, 7, 1)
POOLING_RATIOS = (8, 4, 2, 1)
EXPANSIONS = (8, 8, 4, 4)


def _norm(dim: int) -> nn.GroupNorm:
    return nn.GroupNorm(1, dim, eps=1e-6)


class Attention(nn.Module):
    """With a grid of 1, plain global attention. `proj_norm` is stored but never run."""

    def __init__(self, dim: int, head_size: int, grid: int, ratio: int) -> None:
        super().__init__()
        self.heads, self.head_size = dim // head_size, head_size
        self.grid, self.ratio = grid, ratio
        self.norm = _norm(dim)
        self.qkv = nn.Conv2d(dim, 3 * dim, 1)
        self.proj = nn.Conv2d(dim, dim, 1)
        self.proj_norm = _norm(dim)
        if grid > 1:
            self.grid_norm = _norm(dim)
            self.ds_norm = _norm(dim)
            self.q = nn.Conv2d(dim, dim, 1)
            self.kv = nn.Conv2d(dim, 2 * dim, 1)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x))
        if self.grid == 1:
            qkv = self._split_heads(qkv, 3)
            x = attend(qkv[0], qkv[1], qkv[2]).transpose(-2, -1).reshape(x.shape)
        else:
            local = self.grid_norm(x + self._attend_in_grids(qkv))
            query = self.q(local).reshape(x.shape[0], self.heads, self.head_size, -1)
            pooled = self.ds_norm(functional.avg_pool2d(local, self.ratio))
            kv = self._split_heads(self.kv(pooled), 2)
            attended = attend(query.transpose(-2, -1), kv[0], kv[1])
            x = attended.transpose(-2, -1).reshape(x.shape) + local
        out: Tensor = self.proj(x)
        return out

    def _split_heads(self, x: Tensor, parts: int) -> Tensor:
        """(B, parts * C, H, W) to (parts, B, heads, H*W, head size)."""
        return x.reshape(x.shape[0], parts, self.heads, self.head_size, -1).permute(1, 0, 2, 4, 3)

    def _attend_in_grids(self, qkv: Tensor) -> Tensor:
        """(B, 3 * C, H, W) to (B, C, H, W)."""
        batch, _, height, width = qkv.shape
        grid, heads, head_size = self.grid, self.heads, self.head_size
        rows, columns = height // grid, width // grid
        qkv = qkv.reshape(batch, 3, heads, head_size, rows, grid, columns, grid)
        qkv = qkv.permute(1, 0, 2, 4, 6, 5, 7, 3).reshape(3, -1, grid**2, head_size)
        x = attend(qkv[0], qkv[1], qkv[2])
        x = x.reshape(batch, heads, rows, columns, grid, grid, head_size)
        return x.permute(0, 1, 6, 2, 4, 3, 5).reshape(batch, heads * head_size, height, width)


class Block(nn.Module):
    def __init__(self, dim: int, head_size: int, kernel: int, stage: int) -> None:
        super().__init__()
        hidden = dim * EXPANSIONS[stage]
        depthwise = nn.Conv2d(hidden, hidden, kernel, 1, kernel // 2, groups=hidden, bias=False)
        self.attn = Attention(dim, head_size, GRIDS[stage], POOLING_RATIOS[stage])
        self.conv = nn.Sequential(
            OrderedDict(
                conv1=nn.Sequential(_norm(dim), nn.Conv2d(dim, hidden, 1, bias=False), nn.SiLU()),
                conv2=nn.Sequential(depthwise, nn.SiLU()),
                conv3=nn.Sequential(nn.Conv2d(hidden, dim, 1, bias=False), _norm(dim)),
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(x)
        out: Tensor = x + self.conv(x)
        return out


class HATNet(ReferenceModel):
    classifier_name = "classifier.1"
    size_multiple = 224

    def __init__(
        self,
        depths: Sequence[int],
        widths: Sequence[int] = (64, 128, 320, 512),
        head_size: int = 64,
        kernels: Sequence[int] = (3, 3, 3, 3),
        num_classes: int = 1000,
    ) -> None:
        super().__init__()
        self.patch_embed = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1), _norm(16), nn.SiLU(), nn.Conv2d(16, widths[0], 3, 2, 1)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(*(Block(widths[i], head_size, kernels[i], i) for _ in range(depths[i])))
            for i in range(4)
        )
        self.ds2, self.ds3, self.ds4 = (
            nn.Sequential(
                OrderedDict(
                    conv=nn.Conv2d(widths[i - 1], widths[i], 3, 2, 1), norm=_norm(widths[i])
                )
            )
            for i in (1, 2, 3)
        )
        self.classifier = nn.Sequential(nn.Flatten(), nn.Linear(widths[-1], num_classes))

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        entries = (self.patch_embed, self.ds2, self.ds3, self.ds4)
        feature_maps = []
        for entry, blocks in zip(entries, self.blocks, strict=True):
            x = blocks(entry(x))
            feature_maps.append(x)
        if self.features_only:
            return feature_maps
        logits: Tensor = self.classifier(functional.adaptive_avg_pool2d(x, 1))
        return logits
