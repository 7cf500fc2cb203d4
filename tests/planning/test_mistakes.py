"""Mistakes show at `plan`, and what one plugin may take from another."""

import pytest
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn

import et_passkit
from et_passkit import PasskitError
from support import U55, seeded


@pytest.mark.parametrize(
    ("name", "options", "advice"),
    [
        ("core.fold_padding", {"grow_depthwise": "false"}, "Did you mean False"),
        ("core.fold_padding", {"grow_depthwise": 0}, "Give it as bool"),
        ("core.fold_padding", {"max_stride": "3"}, r"Give it as int \| None"),
        ("core.fold_padding", {"max_stride": True}, r"Give it as int \| None"),
        ("core.fold_padding", {"max_strid": 3}, "Did you mean 'max_stride'"),
        ("core.bound_masks", {"leak": "0.1"}, "Give it as float"),
        ("core.split_pools", {"when": ["avrage 2d"]}, "Did you mean 'average'"),
        ("core.split_pools", {"when": "max !paded"}, "Did you mean 'padded'"),
        ("core.split_pools", {"when": True}, "Give a list"),
    ],
)
def test_a_wrong_option_is_refused_with_the_nearest_spelling(name, options, advice):
    with pytest.raises(PasskitError, match=f"{name}.*{advice}"):
        et_passkit.plan(U55, options={name: options})


def test_a_plugin_s_own_choice_of_traits_is_checked(install):
    source = "@hookimpl\ndef use_core_passes(context):\n    return {}\n"
    install("acme", source.format({"core.split_resizes": {"when": ["cubik"]}}))
    with pytest.raises(PasskitError, match="Did you mean 'cubic'"):
        et_passkit.plan("acme")


@pytest.mark.parametrize("relation", ["after", "before", "unless"])
@pytest.mark.parametrize(
    ("typed", "meant"),
    [("core.fold_batchnorm", "core.fold_batch_norm"), ("arm.sum_keep_dim", "arm.sum_keepdim")],
)
def test_a_constraint_on_no_pass_of_an_installed_namespace(offer, relation, typed, meant):
    offer("acme", post_quant_passes=f"PassSpec('acme.a', print, {relation}=[{typed!r}])")
    with pytest.raises(PasskitError, match=f"acme.a.*Did you mean '{meant}'"):
        et_passkit.plan("acme")


@pytest.mark.parametrize("other", ["absent.fuse", "arm.sum_keepdim", "arm.transpose_inputs"])
def test_a_constraint_on_a_pass_that_is_only_absent_is_ignored(offer, other):
    offer("acme", post_quant_passes=f"PassSpec('acme.a', print, after=[{other!r}])")
    assert "absent, ignored" in str(et_passkit.plan("acme"))


def test_a_user_enables_another_vendor_s_pass():
    model, (inputs, *_) = seeded(lambda: nn.Conv2d(3, 8, 4, stride=4), (1, 3, 16, 16))
    assert "arm.gather_patches" not in str(et_passkit.plan("xnnpack"))
    edge = et_passkit.lower(model, inputs, "xnnpack", enable=["arm.gather_patches"])
    (record,) = (record for record in edge.report.passes if record.name == "arm.gather_patches")
    assert (record.rewrites, record.verdict.status) == (1, "verified")
    assert edge.report.accuracy.sqnr_db > 100


@pytest.mark.parametrize("name", ["arm.pad_in_window", "samsung.fuse_conv_activation"])
def test_a_pass_that_only_its_own_backend_understands_cannot_be_borrowed(name):
    with pytest.raises(PasskitError, match="only its own backend"):
        et_passkit.plan("xnnpack", enable=[name])


class Tuned(XnnpackPartitioner):
    pass


class FineTuned(Tuned):
    pass


def test_the_more_specific_claim_on_a_partitioner_wins(install):
    claim = f"Target(partitioners=['{__name__}.Tuned'])"
    install("acme", f"@hookimpl\ndef declare_target(context):\n    return {claim}\n")
    kinds = (XnnpackPartitioner, Tuned, FineTuned)
    assert [et_passkit.plan(kind()).target for kind in kinds] == ["xnnpack", "acme", "acme"]
