"""The corruptions again, in NumPy, SciPy, scikit-image, OpenCV and Pillow: (rng, image, *constants) -> image."""

import io

import cv2
import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import color, filters, util


def _pillow(x):
    return Image.fromarray(np.round(x * 255).astype(np.uint8))


def _blurred(x, sigma):
    return filters.gaussian(x, sigma, channel_axis=-1 if x.ndim == 3 else None)


def _zoomed(x, factor):
    crop = np.ceil(np.array(x.shape[:2]) / factor).astype(int)
    top, left = (x.shape[:2] - crop) // 2
    large = ndimage.zoom(x[top : top + crop[0], left : left + crop[1]], (factor, factor, 1), order=1, mode="nearest")
    top, left = (np.array(large.shape[:2]) - x.shape[:2]) // 2
    return large[top : top + x.shape[0], left : left + x.shape[1]]


def smeared(x, radius, sigma, degrees):
    taps = np.exp(-(np.arange(2 * radius + 1) ** 2) / (2 * sigma**2))
    direction = np.array([np.sin(np.deg2rad(degrees)), np.cos(np.deg2rad(degrees)), 0])
    return np.average(
        [ndimage.shift(x, -np.round(i * direction), order=0, mode="nearest") for i in range(len(taps))], 0, taps
    )


def copied(x, offsets, delta):
    x = x.copy()
    for row in range(x.shape[0] - delta, delta, -1):
        for column in range(x.shape[1] - delta, delta, -1):
            x[row, column] = x[row + offsets[0, row, column], column + offsets[1, row, column]]
    return x


def affine(x, moves):
    centre, reach = np.array(x.shape[1::-1]) // 2, min(x.shape[:2]) // 3
    anchors = np.float32([centre + reach, centre + np.array([reach, -reach]), centre - reach])
    return cv2.warpAffine(
        x,
        cv2.getAffineTransform(anchors, np.float32(anchors + moves)),
        x.shape[1::-1],
        borderMode=cv2.BORDER_REFLECT_101,
    )


def _plasma(rng, side, decay):
    height, step, amplitude = np.zeros((side, side)), side, 100.0
    while step > 1:
        half = step // 2
        diagonal, straight = [(1, 1), (1, -1), (-1, 1), (-1, -1)], [(0, 1), (0, -1), (1, 0), (-1, 0)]
        for top, left, neighbours in ((half, half, diagonal), (0, half, straight), (half, 0, straight)):
            mean = np.mean(
                [np.roll(height, (i * half, j * half), (0, 1))[top::step, left::step] for i, j in neighbours], 0
            )
            height[top::step, left::step] = mean + amplitude * rng.uniform(-amplitude, amplitude, mean.shape)
        step, amplitude = half, amplitude / decay
    return (height - height.min()) / np.ptp(height)


def gaussian_noise(rng, x, std):
    return util.random_noise(x, "gaussian", rng, var=std**2)


def speckle_noise(rng, x, std):
    return util.random_noise(x, "speckle", rng, var=std**2)


def impulse_noise(rng, x, amount):
    return util.random_noise(x, "s&p", rng, amount=amount)


def shot_noise(rng, x, photons):
    return rng.poisson(x * photons) / photons


def gaussian_blur(_, x, sigma):
    return _blurred(x, sigma)


def glass_blur(rng, x, sigma, delta, passes):
    x = np.floor(_blurred(x, sigma) * 255 + 1e-3) / 255
    for _ in range(passes):
        x = copied(x, rng.integers(-delta, delta, (2, *x.shape[:2])), delta)
    return _blurred(x, sigma)


def defocus_blur(_, x, radius, sigma):
    disk = np.hypot(*np.mgrid[-max(radius, 8) : max(radius, 8) + 1, -max(radius, 8) : max(radius, 8) + 1]) <= radius
    return cv2.filter2D(x, -1, cv2.GaussianBlur(disk / disk.sum(), (5, 5) if radius > 8 else (3, 3), sigma))


def motion_blur(rng, x, radius, sigma):
    return np.round(smeared(x, radius, sigma, rng.uniform(-45, 45)) * 255) / 255


def zoom_blur(_, x, count, step):
    return np.mean([x, *(_zoomed(x, factor) for factor in np.arange(1, 2, step)[:count])], axis=0)


def fog(rng, x, strength, decay):
    mist = _plasma(rng, 32 if len(x) <= 32 else 256, decay)[: x.shape[0], : x.shape[1], None]
    return (x + strength * mist) * x.max() / (x.max() + strength)


def snow(rng, x, mean, std, zoom, threshold, radius, sigma, keep):
    layer = _zoomed(rng.normal(mean, std, (*x.shape[:2], 1)), zoom)
    layer = smeared((layer * (layer >= threshold)).clip(0, 1), radius, sigma, rng.uniform(-135, -45))
    whitened = np.maximum(x, 1.5 * cv2.cvtColor(np.float32(x), cv2.COLOR_RGB2GRAY)[..., None] + 0.5)
    return keep * x + (1 - keep) * whitened + layer + np.rot90(layer, 2)


def spatter(rng, x, mean, std, sigma, threshold, strength, mud):
    layer = _blurred(rng.normal(mean, std, x.shape[:2]), sigma)
    if mud:
        mask = _blurred(1.0 * (layer > threshold), strength)[..., None]
        mask = mask * (mask >= 0.8)
        return x * (1 - mask) + mask * np.array([63, 42, 20]) / 255
    layer = (layer * (layer >= threshold) * 255).astype(int).astype(np.uint8)
    distance = cv2.distanceTransform(255 - cv2.Canny(layer, 50, 150), cv2.DIST_L2, 5).clip(0, 20)
    relief = cv2.equalizeHist(cv2.blur(distance, (3, 3)).astype(np.uint8))
    shine = (
        1.0 * layer * cv2.blur(cv2.filter2D(relief, cv2.CV_8U, np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])), (3, 3))
    )
    return x + (strength * shine / max(shine.max(), 1))[..., None] * np.array([175, 238, 238]) / 255


def contrast(_, x, factor):
    return x * factor + (1 - factor) * x.mean(axis=(0, 1))


def brightness(_, x, added):
    return color.hsv2rgb((color.rgb2hsv(x) + np.array([0, 0, added])).clip(0, 1))


def saturate(_, x, factor, offset):
    return color.hsv2rgb((color.rgb2hsv(x) * [1, factor, 1] + [0, offset, 0]).clip(0, 1))


def jpeg_compression(_, x, quality):
    _pillow(x).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file)) / 255


def pixelate(_, x, scale):
    size = x.shape[1::-1]
    return np.asarray(_pillow(x).resize([int(side * scale) for side in size], Image.BOX).resize(size, Image.BOX)) / 255


def elastic_transform(rng, x, alpha, sigma, jitter):
    x, grid = affine(x, rng.uniform(-jitter, jitter, (3, 2))), np.indices(x.shape).astype(float)
    for axis in (0, 1):
        grid[axis] += (
            alpha * filters.gaussian(rng.uniform(-1, 1, x.shape[:2]), sigma, mode="reflect", truncate=3)[..., None]
        )
    return ndimage.map_coordinates(x, grid, order=1, mode="reflect")
