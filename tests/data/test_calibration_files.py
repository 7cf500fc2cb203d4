import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from et_passkit import PasskitError, PasskitWarning, plan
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


def load_calibration(path, program, purpose="calibration"):
    files = Files(schedule_of(plan("core")).catalog.parts)
    return list(files.read([path], program, Call(*program.example_inputs), purpose))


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
        ("parts.npz", {"first": DATA[:2].numpy(), "second": DATA[2:].numpy()}),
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


def test_raw_pixels_are_pointed_out(one, tmp_path):
    with pytest.warns(PasskitWarning, match="without scaling"):
        load_calibration(write(tmp_path, "pixels.npy", DATA.byte().numpy()), one)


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
