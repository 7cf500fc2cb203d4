import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.export import Dim

from et_passkit import PasskitError, plan
from et_passkit.api.plan import schedule_of
from et_passkit.data.calls import Call
from et_passkit.data.files import Files

DATA = torch.arange(6 * 3 * 4 * 5.0).view(6, 3, 4, 5)


class Two(nn.Module):
    def forward(self, image, mask, scale=2):
        return image * mask.sum() * scale


@pytest.fixture(scope="module")
def one():
    return torch.export.export(nn.ReLU(), (torch.zeros(2, 3, 4, 5),))


@pytest.fixture(scope="module")
def two():
    return torch.export.export(
        Two(), (torch.zeros(2, 3, 4, 5),), {"mask": torch.ones(2, 7, dtype=torch.int32), "scale": 3}
    )


def load_calibration(path, program, reader=None, **options):
    files = Files(schedule_of(plan("core")).catalog.parts, reader, options)
    return list(files.read([path], program, Call(*program.example_inputs), "calibration")[0])


def write(folder, name, data):
    with (path := folder / name).open("wb") as file:
        if name.lower().endswith(".pt"):
            torch.save(data, file)
        elif isinstance(data, dict):
            np.savez(file, **data)
        else:
            np.save(file, data)
    return path


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.npy", DATA.numpy()),
        ("données de test.NPY", DATA.double().numpy()),
        ("fortran.npy", np.asfortranarray(DATA.numpy())),
        ("big_endian.npy", DATA.numpy().astype(">f4")),
        ("batches.npy", DATA.view(2, 3, 3, 4, 5).numpy()),
        ("named.npz", {"INPUT": DATA.numpy(), "labels": np.arange(6)}),
        ("parts.npz", {f"batch_{k}": DATA[2 * k : 2 * k + 2].numpy() for k in range(3)}),
        ("tensor.pt", DATA.contiguous(memory_format=torch.channels_last).requires_grad_()),
        ("samples.pt", list(DATA)),
        ("calls.pt", [(batch,) for batch in DATA.split(1)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_as_people_save_it_gives_the_same_batches(one, tmp_path, name, data):
    batches = [call.args[0] for call in load_calibration(write(tmp_path, name, data), one)]
    assert all(batch.is_contiguous() and len(batch) == 2 for batch in batches)
    torch.testing.assert_close(torch.cat(batches), DATA)


def test_the_last_batch_is_filled_up(one, tmp_path):
    _, (args, _) = load_calibration(write(tmp_path, "odd.npy", DATA[:3].numpy()), one)
    assert torch.equal(args[0], DATA[[2, 0]])


def test_samples_may_differ_in_a_dynamic_size(tmp_path):
    program = torch.export.export(
        nn.ReLU(), (DATA[:1],), dynamic_shapes=({3: Dim("width", max=9)},)
    )
    calls = load_calibration(write(tmp_path, "mixed.pt", [DATA[0], DATA[1, ..., :3]]), program)
    assert [call.args[0].shape[3] for call in calls] == [5, 3]


@pytest.mark.parametrize("keys", [("Image", "mask"), ("arr_0", "arr_1")])
def test_several_inputs_go_by_name_or_order(two, tmp_path, keys):
    arrays = dict(zip(keys, (DATA.numpy(), np.ones((6, 7), dtype=np.int64)), strict=True))
    calls = load_calibration(write(tmp_path, "both.npz", arrays), two)
    assert len(calls) == 3
    assert (calls[0].kwargs["mask"].dtype, calls[0].kwargs["scale"]) == (torch.int32, 3)


@pytest.mark.parametrize(
    ("options", "scaled"),
    [
        ({"scale": "1"}, lambda x: x),
        ({"mean": [0, 0.5, 1], "std": 0.5}, lambda x: x / 127.5 - torch.arange(3).view(3, 1, 1)),
    ],
)
def test_bytes_are_scaled_as_the_user_says(one, tmp_path, options, scaled):
    calls = load_calibration(write(tmp_path, "pixels.npy", DATA.byte().numpy()), one, **options)
    torch.testing.assert_close(
        torch.cat([call.args[0] for call in calls]), scaled(DATA.byte() * 1.0)
    )


@pytest.mark.parametrize(
    ("name", "data", "key"),
    [
        ("named.npz", {"targets": -DATA.numpy(), "images": DATA.numpy()}, "Images"),
        ("numbered.npz", {"arr_0": DATA.numpy(), "arr_1": -DATA.numpy()}, "arr_0"),
        ("pair.pt", (DATA, -DATA), 0),
        ("pairs.pt", [[x, -x] for x in DATA.split(2)], "0"),
        ("records.pt", [{"target": -x, "image": x} for x in DATA], "image"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_inputs_beside_targets_must_be_named(one, tmp_path, name, data, key):
    with pytest.raises(PasskitError, match="say which it is with the reader option key"):
        load_calibration(file := write(tmp_path, name, data), one)
    assert torch.equal(torch.cat([c.args[0] for c in load_calibration(file, one, key=key)]), DATA)


def test_inputs_of_varying_length_keep_their_partners(tmp_path):
    example, sizes = (torch.ones(2, 4), torch.ones(2, 1), 2), ({1: Dim("n", max=9)}, None, None)
    program = torch.export.export(Two(), example, dynamic_shapes=sizes)
    samples = [
        (torch.full((1, n), 1.0 * k), torch.full((1, 1), 1.0 * k))
        for k, n in enumerate([4, 6, 4, 6, 6])
    ]
    calls = load_calibration(write(tmp_path, "samples.pt", samples), program)
    assert [call.args[0][:, 0].tolist() for call in calls] == [[0, 2], [1, 3], [4, 1]]
    assert all(torch.equal(call.args[0][:, :1], call.args[1]) for call in calls)


def test_arrays_beside_pictures_are_not_passed_over(one, tmp_path):
    write(tmp_path, "more.npy", DATA.numpy())
    for name in "ab":
        Image.new("RGB", (5, 4)).save(tmp_path / f"{name}.png")
    with pytest.raises(PasskitError, match="for the readers photographs and tensors"):
        load_calibration(tmp_path, one)
    assert [len(load_calibration(tmp_path, one, name)) for name in ("photographs", "tensors")] == [
        1,
        3,
    ]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (
            "last.npy",
            DATA.permute(0, 2, 3, 1).numpy(),
            r"looks channels-last; save np.moveaxis\(data, -1, -3\)",
        ),
        (
            "small.npy",
            DATA[..., :2].numpy(),
            r"has shape \[6, 3, 4, 2\], and input takes \[2, 3, 4, 5\]",
        ),
        ("pixels.npy", DATA.byte().numpy(), "Say how they are scaled"),
        ("sound.npy", DATA.short().numpy(), "Say how they are scaled"),
        ("empty.npy", DATA[:0].numpy(), "no samples"),
        ("nan.npy", (DATA * np.nan).numpy(), "NaN"),
        ("objects.npy", np.array([{}], dtype=object), "pickled objects"),
        ("module.pt", nn.ReLU(), "pickled objects"),
        ("data.csv", DATA.numpy(), "kind of file is unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.count(".") == 1 else "",
)
def test_unusable_data_names_the_cause(one, tmp_path, name, data, message):
    with pytest.raises(PasskitError, match=message):
        load_calibration(write(tmp_path, name, data), one)


def test_several_inputs_need_their_names(two, tmp_path):
    with pytest.raises(PasskitError, match="Name them image, mask"):
        load_calibration(write(tmp_path, "both.npz", {"a": DATA.numpy(), "b": DATA.numpy()}), two)
