"""A folder of photographs, as people keep them."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from et_passkit import PasskitError, load_photographs

EXAMPLE = torch.zeros(1, 3, 8, 8)


def upright():
    """Red above blue."""
    pixels = np.zeros((40, 30, 3), np.uint8)
    pixels[:20, :, 0] = pixels[20:, :, 2] = 255
    return Image.fromarray(pixels)


def loaded(folder, example=EXAMPLE, **scaling):
    return torch.cat([call.args[0] for call in load_photographs(folder, example, **scaling)])


def test_a_photograph_is_the_same_however_it_was_saved(tmp_path):
    (tmp_path / "Été 2026").mkdir()
    upright().save(tmp_path / "a.png")
    upright().resize((300, 400), Image.Resampling.NEAREST).save(tmp_path / "Été 2026" / "B.JPG")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    upright().transpose(Image.Transpose.ROTATE_90).save(
        tmp_path / "c.jpeg", exif=exif, subsampling=0
    )
    upright().convert("RGBA").save(tmp_path / "d.PNG")
    upright().convert("P").save(tmp_path / "no suffix", "GIF")
    upright().convert("CMYK").save(tmp_path / "print.jpg")
    first, *others = loaded(tmp_path)
    assert first[0, 0, 0] == first[2, -1, 0] == 1
    torch.testing.assert_close(torch.stack(others), first.expand(5, -1, -1, -1), atol=0.06, rtol=0)


def test_grey_deep_and_transparent_pixels_get_their_values(tmp_path):
    Image.new("L", (9, 9), 51).save(tmp_path / "a.png")
    Image.fromarray(np.full((9, 9), 51 * 257, np.uint16)).save(tmp_path / "b.png")
    Image.new("RGBA", (9, 9), (0, 0, 0, 204)).save(tmp_path / "c.png")
    found = loaded(tmp_path, mean=[0.2, 0.1, 0], std=0.5)
    torch.testing.assert_close(found[:, :, 0, 0], torch.tensor([[0, 0.2, 0.4]] * 3))


def test_stray_files_are_skipped_and_named(tmp_path):
    upright().save(whole := tmp_path / "a.jpg")
    (tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[:-40])
    (tmp_path / "notes.txt").write_text("cats")
    (tmp_path / ".thumbnails").mkdir()
    upright().save(tmp_path / ".thumbnails" / "small.png")
    batches = load_photographs(tmp_path, EXAMPLE)
    assert len(batches) == 1
    assert str(batches).startswith("1 photograph in ")
    assert str(batches).endswith("small.png, cut.jpg, notes.txt.")


def test_the_batches_are_like_the_example(tmp_path):
    for name in "abc":
        upright().save(tmp_path / f"{name}.png")
    assert loaded(tmp_path, torch.zeros(2, 1, 6, 4)).shape == (4, 1, 6, 4)
    pixels = loaded(tmp_path, torch.zeros(1, 8, 6, 3, dtype=torch.uint8))
    assert pixels[0, 0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("example", "scaling", "message"),
    [
        (EXAMPLE, {}, "None of the 0 files"),
        (torch.zeros(1, 16, 8, 8), {}, "no image of 1 or 3 channels"),
        (EXAMPLE, {"mean": 127.5}, "Divide it by 255"),
        (EXAMPLE, {"std": [0.5, 0.5]}, "one for each channel"),
        (EXAMPLE, {"std": 0}, "above zero"),
        ((EXAMPLE, EXAMPLE), {}, "one input"),
    ],
)
def test_a_wrong_request_names_its_cause(tmp_path, example, scaling, message):
    with pytest.raises(PasskitError, match=message):
        load_photographs(tmp_path, example, **scaling)


def test_a_linked_folder_counts_once(tmp_path):
    for folder in ("data/cat", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
        upright().save(tmp_path / folder / "1.png")
    (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    assert len(loaded(tmp_path / "data")) == 2


def test_floats_from_zero_to_one_are_pixels(tmp_path):
    Image.fromarray(np.full((8, 8), 0.6, np.float32)).save(tmp_path / "scan.tif")
    assert loaded(tmp_path).unique().tolist() == [pytest.approx(0.6)]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_with_no_known_white_are_refused(tmp_path, dtype):
    Image.fromarray(np.full((8, 8), 153, dtype)).save(tmp_path / "scan.tif")
    with pytest.raises(PasskitError, match=r"scan\.tif has pixels of 32 bits"):
        loaded(tmp_path)
