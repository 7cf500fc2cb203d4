"""Labels, metrics beside the float model's, and limits on them."""

import base64
import io

import pytest
import torch
from PIL import Image
from torch import nn

import et_passkit
from et_passkit import AccuracyError, PasskitError, Report
from et_passkit.search.limits import Limit, read_limits
from support import U55, seeded


class Classifier(nn.Module):
    """A hidden offset makes the steps of 8 bits coarse, and no remedy reaches it."""

    def __init__(self, offset=0.0, classes=10):
        super().__init__()
        self.body, self.head = nn.Conv2d(3, 32, 4), nn.Linear(32, classes, bias=False)
        self.register_buffer("offset", torch.tensor([offset] + [0.0] * 31))
        self.register_buffer("back", -self.offset)

    def forward(self, x):
        return self.head(self.body(x).flatten(1) + self.offset + self.back)


def task(offset=0.0, classes=10):
    """A quarter of the labels are not the float model's class."""
    model, batches = seeded(lambda: Classifier(offset, classes), (16, 3, 4, 4), 16)
    labels = [model(*batch).argmax(1) for batch in batches]
    for own in labels:
        own[:4] = (own[:4] + 1) % classes
    return model, batches[:8], [(x, y) for (x,), y in zip(batches[8:], labels[8:], strict=True)]


def lowered(
    model, calibration, validation=None, target="xnnpack", entrance=et_passkit.lower, **more
):
    options = {"quantizer": "int8", "calibration": calibration, "validation": validation} | more
    return entrance(model, calibration[0], target, **options)


def scores(edge):
    return {score.name: score for score in edge.report.accuracy.scores}


def test_labels_give_top1_beside_the_float_models():
    model, calibration, validation = task(30.0)
    edge = lowered(model, calibration, validation)
    run, (top1, top5, agreement) = et_passkit.simulator(edge), scores(edge).values()
    right = torch.cat([run(x).argmax(1) == y for x, y in validation]).double().mean()
    assert (top1.of_float, top1.lowered, top1.samples) == (0.75, right, 128)
    assert top1.interval[0] < top1.lowered < top1.interval[1] < top1.interval[0] + 0.2
    assert top1.lowered < top5.lowered and agreement.of_float == 1 > agreement.lowered
    assert "75.0%" in str(edge.report) and "75.0%" in edge.report.to_html()
    assert Report.from_json(edge.report.to_json()).accuracy == edge.report.accuracy

    changed = edge.report.accuracy.changed[0]
    x, y = validation[changed.batch]
    classes = [int(f(x)[changed.row].argmax()) for f in (model, run)]
    assert [changed.float_class, changed.lowered_class] == classes and changed.label == y[
        changed.row
    ]
    assert Image.open(io.BytesIO(base64.b64decode(changed.picture))).size == (4, 4)
    assert changed.picture in edge.report.to_html()


@pytest.mark.parametrize(
    "form",
    [
        lambda pairs: [((x,), y.tolist()) for x, y in pairs],
        lambda pairs: ([x, y.numpy()] for x, y in pairs),
        lambda pairs: torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(*map(torch.cat, zip(*pairs, strict=True))), 16
        ),
    ],
)
def test_labels_come_as_users_have_them(form):
    model, _, validation = task()
    data = {"calibration": form(validation), "validation": form(validation)}
    edge = et_passkit.lower(model, validation[0][0], "xnnpack", quantizer="int8", **data)
    assert scores(edge)["top1"].of_float == 0.75


@pytest.mark.parametrize(
    ("limits", "is_met"),
    [
        ({"top1": 0.5}, True),
        ({"top1": "80%"}, False),
        ({" Top1 ": "Float - 25%"}, True),
        ({"agreement": "float-0.01"}, False),
        ({"cosine": 0.9, "sqnr": 60}, False),
        ({"error": 10}, True),
        ({"error": 0.001}, False),
        ({"error": "float+0.001"}, False),
    ],
)
def test_a_limit_gates_the_build(limits, is_met):
    options = {"limits": limits, "metrics": {"error": lambda a, b: (a - b).abs().mean()}}
    if is_met:
        found = scores(lowered(*task(30.0), **options)).values()
        assert sum(score.limit is not None for score in found) == 1
    else:
        with pytest.raises(AccuracyError, match=r"A limit is missed: \w+ is .* the limit is"):
            lowered(*task(30.0), **options)


def test_a_plugins_metric_gets_the_labels(install):
    install(
        "acme",
        """
        from et_passkit import Metric, Part

        class Misses(Metric):
            needs_labels, higher_is_better = True, False

            def measure(self, labels, outputs):
                return sum(int((y != x.argmax(1)).sum()) for y, x in zip(labels, outputs))

        @hookimpl
        def declare_parts(context):
            return [Part("metric", "misses", Misses, targets=["xnnpack"])]
        """,
    )
    with pytest.raises(AccuracyError, match="where float has 32 and the limit is 20"):
        lowered(*task(), limits={"misses": 20})


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"top1": "high"}, "The limit on top1 is 'high'"),
        ({"top1": float("nan")}, "The limit on top1 is nan"),
        ({"top1": 70}, "share from 0 to 1"),
        ({"top1": -0.02}, "float-2%"),
        ({"top-1": 0.7}, "Did you mean 'top1'"),
        (0.7, "Give them by metric"),
    ],
)
def test_a_wrong_limit_is_refused(limits, message):
    with pytest.raises(PasskitError, match=message):
        lowered(*task(), limits=limits)


def test_limits_are_read_as_they_are_typed():
    typed = {"a": " 70 %", "b": "FLOAT\N{MINUS SIGN}1e-2", "c": "-3"}
    assert read_limits(typed) == {"a": Limit(0.7), "b": Limit(-0.01, True), "c": Limit(-3)}


def test_top1_without_labels_is_refused():
    model, calibration, _ = task()
    with pytest.raises(PasskitError, match="top1 needs labels"):
        lowered(model, calibration, calibration, limits={"top1": 0.5})


def test_a_noisy_classifier_whose_classes_agree_is_accepted():
    accuracy = lowered(*task(170.0, classes=3)[:2]).report.accuracy
    assert accuracy.sqnr_db < 10 and accuracy.keeps_classes and not accuracy.is_ruined


def test_one_whose_classes_do_not_is_refused():
    with pytest.raises(AccuracyError, match="mostly noise"):
        lowered(*task(1000.0)[:2])


def test_auto_searches_under_a_limit():
    model, calibration, validation = task(170.0)
    options = {"quantizer": "auto", "limits": {"top1": "float-3%"}, "cost_model": "operations"}
    edge = lowered(model, calibration, validation, **options)
    plain, *others = (c for c in edge.report.quantization.candidates if c.is_lowered)
    assert plain.label == "int8" and scores(edge)["top1"].lowered >= 0.72
    assert [c.label for c in others if c.is_chosen] in (["mix 1"], ["mix 2"])


@pytest.mark.main_version
def test_tune_keeps_a_limit():
    with pytest.raises(AccuracyError, match=r"No plan keeps the limits.*top1 is"):
        lowered(*task(), U55, et_passkit.tune, limits={"top1": 0.9})
