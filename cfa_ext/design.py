"""Judges a tile by how well the best linear decoders could do behind it.

Patches are grouped by contrast and each group gets a decoder of its own, a stand-in for the gates.
Solved anew for every tile, they never lag behind it as a trained network does.
"""

import itertools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from cfa_ext import ops
from cfa_ext.sensor import Sensor

GROUPS = 3
LEAST_GROUP = 1500  # a decoder fitted to fewer patches would flatter the tile
COMPONENTS = 8  # of the filters' light, and of the target: a spectrum has little beyond them


class LinearError:
    """The mean over patches of the log of their group's least squared error, in the centre."""

    def __init__(
        self, batches: Iterable[Tensor], sensor: Sensor, block: tuple[int, int], noise: float
    ) -> None:
        def needed(scenes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            top, left = ((scenes.shape[2 + a] - block[a]) // 2 for a in (0, 1))
            centre = scenes[..., top : top + block[0], left : left + block[1]].clone()
            return sensor.light(scenes), sensor.target(centre), scenes.mean(1).flatten(1).std(1)

        light, centres, contrast = map(torch.cat, zip(*map(needed, batches), strict=True))
        self.sensor, self.shape, light = sensor, light.shape[2:], light.flatten(2)
        groups = _groups(contrast, light)
        self.filters, values = _components(light.clamp_(0, 1))
        _, targets = _components(centres.flatten(2))
        self.readable, self.targets = values.shape[1], targets.shape[1]

        def moments(members: Tensor) -> tuple[Tensor, Tensor]:
            # In float64: rounding of the bright mean would outweigh the noise of a clean sensor.
            group = torch.cat([values[members], targets[members]], 1).double()
            centred = (group - group.mean(0)).T.contiguous()
            covariance = ops.dense(centred, centred[: self.readable]) / len(members)
            return covariance, centred[self.readable :].square().sum() / len(members)

        covariance, self.variance = map(torch.stack, zip(*map(moments, groups), strict=True))
        # (group, light's value and then target's, light's component, pixel)
        self.covariance = covariance.unflatten(2, (self.filters.shape[1], -1))
        self.shares = covariance.new_tensor([len(members) / len(light) for members in groups])
        # Without a floor, a flat-coloured chart and no noise would make the covariances singular.
        floor = 1e-7 + 1e-5 * self.variance.mean() / self.targets
        levels = torch.stack([light[members].mean((0, 2)) for members in groups]).double()
        self.noise = noise**2 + floor + sensor.optics.shot * levels  # variance by group and filter

    def __call__(self) -> Tensor:
        """Differentiable in the sensor's logits."""
        _, sensor_sensor, target_sensor = self._measure(hard=False)
        return self._score(self.variance - _explained(sensor_sensor, target_sensor))

    def _measure(self, hard: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Each pixel's response, and the mosaic's covariance with itself and with the targets."""
        # Sampling is linear in the light, so Equation 1 on the filters gives the responses.
        uniform = torch.cat([self.filters.T, self.noise])[..., None, None]
        sampled = self.sensor.select(uniform.expand(-1, -1, *self.shape), hard).flatten(1)
        response, noise = sampled.split([self.filters.shape[1], len(self.noise)])
        light_sensor, target_sensor = self._split((self.covariance * response).sum(2))
        sensor_sensor = (light_sensor * response[..., None]).sum(1)
        return response, sensor_sensor + torch.diag_embed(noise), target_sensor

    def _split(self, covariance: Tensor) -> tuple[Tensor, Tensor]:
        light, target = covariance.split([self.readable, self.targets], 1)
        return light.unflatten(1, (self.filters.shape[1], -1)), target

    def _score(self, error: Tensor) -> Tensor:
        return self.shares @ (error.clamp(min=0) / self.targets + 1e-10).log()

    @torch.no_grad()
    def sweep(self) -> Tensor:
        """Give each cell in turn its best filter within the limits, and return the new score."""
        rules, choice = self.sensor.rules, self.sensor.choice()
        visit, score = self._visitor(choice)
        # What each change would have cost when its cell was visited.
        cost = torch.full_like(rules.allowed, torch.inf, dtype=torch.float64)

        def changed(cell: tuple[int, ...], index: int) -> Tensor:
            other = choice.clone()
            other[cell] = index
            return other

        def best_permitted(scores: Tensor) -> int:
            cost[:, cell[0], cell[1]] = scores
            return next(i for i in scores.argsort().tolist() if rules.permit(changed(cell, i)))

        # A large tile goes by interleaved grids, or its first rows would take every gain alone.
        cells = list(itertools.product(*map(range, choice.shape)))
        down, across = (-(-side // 8) for side in choice.shape)
        for cell in sorted(cells, key=lambda cell: (cell[0] % down, cell[1] % across)):
            score = visit(cell, best_permitted)
            cost[:, cell[0], cell[1]] -= cost[choice[cell], cell[0], cell[1]].clone()

        # A count at its bound lets cells only trade filters, in pairs.
        cost.masked_fill_(~rules.allowed, torch.inf)
        for _ in cells if rules.counted else ():
            flat, costs = choice.flatten(), cost.flatten(1)
            trades = costs[flat] + costs[flat].T + torch.where(flat[:, None] == flat, torch.inf, 0)
            if not trades.min() < 0:
                break
            pair = [cells[i] for i in divmod(int(trades.argmin()), len(cells))]
            before = [int(choice[cell]) for cell in pair]
            for filters in before[::-1], before:  # the second undoes the first, if it did not gain
                for cell, index in zip(pair, filters, strict=True):
                    new_score = visit(cell, lambda _, index=index: index)  # type: ignore[misc]
                    cost[:, cell[0], cell[1]] = torch.inf
                if new_score < score:
                    break
            score = new_score
        self.sensor.commit(choice)
        return score

    def _visitor(self, choice: Tensor) -> tuple[Callable[..., Tensor], Tensor]:
        """A function that sets one cell of `choice` to the filter that a rule picks by the scores.

        One cell is a few pixels of a patch, so its filters are compared by low-rank updates of
        the inverse covariance, not by solving again.
        """
        response, sensor_sensor, target_sensor = self._measure(hard=True)
        error = self.variance - _explained(sensor_sensor, target_sensor)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(sensor_sensor)).contiguous()
        side, period, filters = self.sensor.rules.side, self.sensor.period, self.filters
        ys, xs = (torch.arange(n, device=choice.device) for n in self.shape)

        def visit(cell: tuple[int, ...], pick: Callable[[Tensor], int]) -> Tensor:
            inside = (ys % period[0] // side == cell[0])[:, None] & (
                xs % period[1] // side == cell[1]
            )
            own = inside.flatten().nonzero()[:, 0]
            identity = torch.eye(len(own)).to(inverse)
            # Forget the cell, and find what each filter there would add to the others' readings.
            rows = inverse[:, own]
            root = _whiten(rows[:, :, own], rows)  # updates by a square stay symmetric
            inverse.baddbmm_(root.mT, root, alpha=-1)
            inverse[:, own] = inverse[:, :, own] = 0
            light_new, target_new = self._split(
                torch.einsum("gvcn,fc->gvfn", self.covariance[..., own], filters)
            )
            sensor_new = (light_new * response[:, :, None, None]).sum(1)
            predictor = (inverse @ sensor_new.flatten(2)).view_as(sensor_new)
            new_new = (
                torch.einsum("gcmfn,fc->gfmn", light_new[:, :, own], filters)
                - torch.einsum("gpfm,gpfn->gfmn", sensor_new, predictor)
                + self.noise[..., None, None] * identity
            )
            unexplained = target_new - (target_sensor @ predictor.flatten(2)).view_as(target_new)
            gain = _explained(new_new, unexplained.transpose(1, 2))
            errors = (error + gain[:, choice[cell]])[:, None] - gain

            choice[cell] = index = pick(self._score(errors))
            error[:], response[:, own] = errors[:, index], filters[index, :, None]
            target_sensor[:, :, own] = target_new[:, :, index]
            change = predictor[:, :, index].clone()
            change[:, own] = -identity
            root = _whiten(new_new[:, index], change.mT)
            inverse.baddbmm_(root.mT, root)
            return self._score(error)

        return visit, self._score(error)


def _groups(contrast: Tensor, light: Tensor) -> list[Tensor]:
    """Indices of patches by contrast. Those in which a filter clips need a decoder of their own."""
    order = contrast.argsort()
    clipped = light.amax((1, 2))[order] > 1.001
    if min(clipped.sum(), (~clipped).sum()) < LEAST_GROUP:
        return list(order.chunk(GROUPS))
    parts = order[~clipped], order[clipped]
    return [group for part in parts for group in part.chunk(min(2, len(part) // LEAST_GROUP))]


def _components(planes: Tensor) -> tuple[Tensor, Tensor]:
    """A basis (C,K) for the channels of (N,C,pixels), and the planes in it, (N, K * pixels)."""
    sample = planes[:, :, ::17].double().transpose(0, 1).flatten(1)
    energy, basis = torch.linalg.eigh(sample @ sample.T)
    basis = basis[:, energy >= 1e-9 * energy[-1]][:, -COMPONENTS:]
    return basis, (basis.T.to(planes) @ planes).flatten(1)


def _whiten(covariance: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), columns, upper=False)


def _explained(reading_reading: Tensor, target_reading: Tensor) -> Tensor:
    """How much of the targets' variance the readings account for."""
    return _whiten(reading_reading, target_reading.mT).square().sum((-2, -1))
