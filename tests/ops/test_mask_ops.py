import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cucssod.ops.mask_ops import apply_pamr


def test_pamr_equals_a_loop_over_the_pixels():
    torch.manual_seed(0)
    colors, probabilities = torch.randint(100, 120, (1, 3, 9, 7), dtype=torch.uint8), torch.rand(1, 4, 9, 7).softmax(1)
    actual = apply_pamr(
        *(maps.repeat_interleave(2, 2).repeat_interleave(2, 3) for maps in (probabilities, colors)), iteration_count=2
    )
    offsets = {(dilation * y, dilation * x) for dilation in (1, 3, 6) for y in (-1, 0, 1) for x in (-1, 0, 1)}
    colors, probabilities = colors[0].permute(1, 2, 0).double().numpy(), probabilities[0].permute(1, 2, 0).numpy()
    for _ in range(2):
        previous = probabilities.copy()
        for y, x in np.ndindex(9, 7):
            neighbors = [(min(8, max(0, y + dy)), min(6, max(0, x + dx))) for dy, dx in offsets]
            distances = np.array([np.abs(colors[position] - colors[y, x]).mean() for position in neighbors])
            weights = np.exp(-distances / (1 + distances.mean() / 5))
            probabilities[y, x] = np.average([previous[position] for position in neighbors], 0, weights)
    torch.testing.assert_close(
        actual, F.interpolate(torch.tensor(probabilities).permute(2, 0, 1)[None], (18, 14), mode="bilinear")
    )


@pytest.mark.parametrize("offset", [-3, 3])
def test_pamr_moves_an_offset_boundary_to_the_image_edge(offset):
    columns = torch.arange(61).expand(1, 1, 45, 61)
    image, inside = (200 * (columns >= 30)).byte().expand(1, 3, -1, -1), ((columns - 29.5 - offset) / 3).sigmoid()
    probabilities = torch.cat([1 - inside, inside], 1)
    boundary_errors = [
        (p.argmax(1) != (columns >= 30)).sum() / 45 for p in (probabilities, apply_pamr(probabilities, image, 3))
    ]
    assert boundary_errors[0] == 3 and boundary_errors[1] <= 1
