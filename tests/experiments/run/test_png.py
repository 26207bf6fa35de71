import io

import numpy as np
import pytest
from PIL import Image, ImageSequence

from dynfuse.experiments.run.png import encode_png


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_each_step_is_a_frame_even_if_nothing_changes(channels):
    frames = np.zeros((6, 2, 3, channels), np.uint8)
    frames[1:4, 0, 1] = 77
    frames[3:, 1, 2, 0] = 200
    image = Image.open(io.BytesIO(encode_png(frames)))
    shown = [(np.atleast_3d(each).tolist(), each.info["duration"]) for each in ImageSequence.Iterator(image)]
    assert shown == [(frame.tolist(), 40) for frame in frames]
