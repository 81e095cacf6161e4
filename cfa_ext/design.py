"""Judges a tile by how well the best linear decoders could do behind it.

Patches are grouped by contrast and each group gets a decoder of its own, a stand-in for the gates.
Solved anew for every tile, they never lag behind it as a trained network does.
"""

import itertools
import math

import torch
from torch import Tensor

from cfa_ext import ops
from cfa_ext.sensor import Sensor

GROUPS = 3


class LinearError:
    """The mean over groups of the log of the least squared error in a patch's central block."""

    def __init__(self, scenes: Tensor, block: tuple[int, int], noise: float) -> None:
        self.shape = scenes.shape[1:]
        index = torch.arange(math.prod(self.shape), device=scenes.device).view(self.shape)
        top, left = ((side - inner) // 2 for side, inner in zip(self.shape[1:], block, strict=True))
        self.pixels = index[0]
        self.targets = index[:, top : top + block[0], left : left + block[1]].flatten()

        def covariance(members: Tensor) -> Tensor:
            # In float64: rounding of the bright mean would outweigh the noise of a clean sensor.
            group = scenes[members].flatten(1).double()
            centred = (group - group.mean(0)).T.contiguous()
            return ops.dense(centred, centred) / len(members)

        by_contrast = scenes.mean(1).flatten(1).std(1).argsort()
        whole = torch.stack([covariance(members) for members in by_contrast.chunk(GROUPS)])
        # Without a floor, a flat-coloured chart and no noise would make the covariances singular.
        self.noise_variance = noise**2 + 1e-7 + 1e-5 * whole.diagonal(dim1=1, dim2=2).mean().item()
        self.variance = whole.diagonal(dim1=1, dim2=2)[:, self.targets].sum(1)
        self.covariance = whole.unflatten(2, (self.shape[0], -1))  # (group, value, channel, pixel)

    def __call__(self, sensor: Sensor, alpha: float | Tensor) -> Tensor:
        """Differentiable in the sensor's logits."""
        _, sensor_sensor, target_sensor = self._measure(sensor, alpha)
        return self._score(self.variance - _explained(sensor_sensor, target_sensor))

    def _measure(self, sensor: Sensor, alpha: float | Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each pixel's response, and the mosaic's covariance with itself and with the targets."""
        # Sampling is linear in the scene, so Equation 1 on the filters gives the responses.
        uniform = sensor.filters.T[:, :, None, None].expand(-1, -1, *self.shape[1:])
        response = ops.mosaic_sample(uniform, sensor.logits, alpha).double().flatten(1)
        scene_sensor = (self.covariance * response).sum(2)
        sensor_sensor = (scene_sensor.unflatten(1, response.shape) * response[..., None]).sum(1)
        return response, self._with_noise(sensor_sensor), scene_sensor[:, self.targets]

    def _with_noise(self, covariance: Tensor) -> Tensor:
        return covariance + self.noise_variance * torch.eye(
            covariance.shape[-1], device=covariance.device
        )

    def _score(self, error: Tensor) -> Tensor:
        return (error.clamp(min=0) / len(self.targets) + 1e-10).log().mean(0)

    @torch.no_grad()
    def sweep(self, sensor: Sensor) -> Tensor:
        """Give each site in turn its best filter, and return the new score.

        One site is a few pixels of a patch, so its filters are compared by low-rank updates of
        the inverse covariance, not by solving again.
        """
        response, sensor_sensor, target_sensor = self._measure(sensor, math.inf)
        error = self.variance - _explained(sensor_sensor, target_sensor)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(sensor_sensor)).contiguous()
        filters = sensor.filters.double()
        height, width = sensor.period
        for y, x in itertools.product(range(height), range(width)):
            own = self.pixels[y::height, x::width].flatten()
            # Forget the site, and find what each filter there would add to the others' readings.
            rows = inverse[:, own]
            root = _whiten(rows[:, :, own], rows)  # updates by a square stay symmetric
            inverse.baddbmm_(root.mT, root, alpha=-1)
            inverse[:, own] = inverse[:, :, own] = 0
            scene_new = torch.einsum("gvcn,fc->gvfn", self.covariance[..., own], filters)
            by_channel = scene_new.unflatten(1, response.shape)
            sensor_new = (by_channel * response[:, :, None, None]).sum(1)
            predictor = (inverse @ sensor_new.flatten(2)).view_as(sensor_new)
            new_new = torch.einsum("gcmfn,fc->gfmn", by_channel[:, :, own], filters)
            new_new = self._with_noise(
                new_new - torch.einsum("gpfm,gpfn->gfmn", sensor_new, predictor)
            )
            target_new = scene_new[:, self.targets]
            unexplained = target_new - (target_sensor @ predictor.flatten(2)).view_as(target_new)
            gain = _explained(new_new, unexplained.transpose(1, 2))
            errors = (error + gain[:, sensor.logits[:, y, x].argmax()])[:, None] - gain

            choice = int(self._score(errors).argmin())
            sensor.logits[:, y, x] = torch.eye(len(filters))[choice]
            error, response[:, own] = errors[:, choice], filters[choice, :, None]
            target_sensor[:, :, own] = target_new[:, :, choice]
            change = predictor[:, :, choice].clone()
            change[:, own] = -torch.eye(len(own)).to(change)
            root = _whiten(new_new[:, choice], change.mT)
            inverse.baddbmm_(root.mT, root)
        return self._score(error)


def _whiten(covariance: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), columns, upper=False)


def _explained(reading_reading: Tensor, target_reading: Tensor) -> Tensor:
    """How much of the targets' variance the readings account for."""
    return _whiten(reading_reading, target_reading.mT).square().sum((-2, -1))
