import itertools
import subprocess
import sys

import pytest

from et_passkit import PasskitError, PassSpec, plan

CORE = "core.remove_redundant_ops"


def spec(name, **fields):
    return f"PassSpec({name!r}, 'nowhere:Pass', **{fields!r})"


def names(made, stage="post_quant"):
    return [step.name for step in made.steps if step.stage == stage]


def test_planning_imports_no_torch():
    script = (
        "import sys, et_passkit\n"
        "for target in ('arm:ethos-u55-128', 'samsung', 'qualcomm', 'xnnpack'):\n"
        "    str(et_passkit.plan(target))\n"
        "assert not {'torch', 'executorch', 'numpy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_target_gets_its_own_passes_and_the_core_ones():
    for target in ("arm", "samsung", "qualcomm"):
        assert {step.spec.namespace for step in plan(target).steps} == {"core", target}


def test_names_are_read_as_people_type_them():
    made = plan(" ARM : Ethos_U55_128 ", only=" Arm.Sum_Keepdim")
    assert (made.target, names(made)) == ("arm:ethos-u55-128", ["arm.sum_keepdim"])


def test_a_plan_prints_its_passes_and_their_reasons(offer):
    offer("acme", post_quant_passes=spec("acme.a", after=["other.b", CORE], summary="Does a thing"))
    (row,) = (line for line in str(plan("acme")).splitlines() if "Does a thing" in line)
    assert "et-passkit-acme" in row
    assert f"after other.b (absent, ignored); after {CORE}" in row


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_the_order_ignores_the_order_of_installation(offer, order):
    plugins = [
        ("acme", f"{spec('acme.z', before=CORE)}, {spec('acme.a', after='third.x')}"),
        ("third", spec("third.x", targets="acme", after=[CORE])),
        ("fourth", spec("fourth.y", targets=["acme"])),
    ]
    for name, specs in (plugins[index] for index in order):
        offer(name, post_quant_passes=specs)
    assert names(plan("acme")) == ["acme.z", CORE, "fourth.y", "third.x", "acme.a"]


def test_another_vendor_changes_a_plan_only_by_naming_it(offer):
    alone = names(plan("arm"))
    offer("acme", post_quant_passes=spec("acme.a", before=[CORE, "arm.sum_keepdim"]))
    assert names(plan("arm")) == alone
    offer("extra", post_quant_passes=spec("extra.a", targets=["arm"], after="arm.sum_keepdim"))
    assert names(plan("arm"))[-1] == "extra.a"


def test_selection_and_options(offer):
    offer(
        "acme",
        post_quant_passes=f"{spec('acme.on')}, {spec('acme.off', default=False, options={'k': 1})}",
    )
    assert names(plan("acme", disable=[CORE])) == ["acme.on"]
    assert names(plan("acme", enable=["acme.off"], disable=["acme.on"])) == ["acme.off", CORE]
    assert names(plan("acme", only=[])) == []
    (step,) = plan("acme", only=["acme.off"], options={"acme.off": {"k": 2}}).steps
    assert step.spec.options == {"k": 2}


def test_a_constraint_that_the_stages_already_keep_is_fine(offer):
    offer("acme", pre_quant_passes=spec("acme.a", before="acme.b"), annotate_layout=spec("acme.b"))
    assert "before acme.b (by stage)" in str(plan("acme"))


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        (
            {
                "post_quant_passes": spec("acme.a", after="acme.b")
                + ","
                + spec("acme.b", after="acme.a")
            },
            r"cycle: acme\.. \(et-passkit-acme\) -> acme\..*disable",
        ),
        (
            {
                "pre_quant_passes": spec("acme.a", after="acme.b"),
                "post_quant_passes": spec("acme.b"),
            },
            "acme.a .* pre_quant_passes and cannot run after acme.b",
        ),
        ({"post_quant_passes": f"{spec('acme.a')}, {spec('acme.a')}"}, "acme.a is declared twice"),
        ({"post_quant_pases": spec("acme.a")}, "et-passkit-acme.*Did you mean 'post_quant_passes'"),
        ({"post_quant_passes": spec("core.mine")}, "'core' is the host's"),
        ({"post_quant_passes": spec("nameless")}, "<namespace>.<pass>"),
        ({"post_quant_passes": "print"}, "wrap each pass in a PassSpec"),
        ({"post_quant_passes": "1 / 0"}, "post_quant_passes failed: ZeroDivisionError"),
    ],
)
def test_a_faulty_plugin_stops_only_its_own_target(offer, hooks, message):
    offer("acme", **hooks)
    with pytest.raises(PasskitError, match=message):
        plan("acme")
    assert "arm.sum_keepdim" in names(plan("arm"))


def test_a_duplicate_names_both_distributions(offer):
    offer("fork", "arm-fork", post_quant_passes=spec("arm.sum_keepdim"))
    with pytest.raises(PasskitError, match=r"et-passkit-arm .* and by arm-fork 1\.0"):
        plan("arm")


def test_a_failed_import_keeps_its_original_error(install):
    install("acme", "import missing_sdk")
    with pytest.raises(PasskitError, match=r"et-passkit-acme 1\.0.*missing_sdk") as raised:
        plan("acme")
    assert isinstance(raised.value.__cause__, ModuleNotFoundError)
    assert "missing_sdk" in str(plan("arm"))


def test_a_plugin_that_exits_on_import_stops_only_its_own_target(install):
    install("acme", "raise SystemExit('no licence')")
    assert "no licence" in str(plan("arm"))


def test_a_plugin_for_a_newer_host_is_not_imported(install):
    install("acme", "import future_api", requires="ET_Passkit[testing] (>=99)")
    with pytest.raises(PasskitError, match=r"needs et-passkit>=99.*Upgrade et-passkit"):
        plan("acme")


def test_a_hook_without_its_decorator_is_noticed(install):
    install("acme", "def post_quant_passes(context): return []")
    with pytest.raises(PasskitError, match="lacks the decorator"):
        plan("acme")


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("qualcom", {}, "Did you mean 'qualcomm'"),
        ("mediatek", {}, "et-passkit-mediatek"),
        ("arm:ethos-u55-129", {}, "Did you mean 'ethos-u55-128'"),
        ("xnnpack:m1", {}, "xnnpack has no chips"),
        ("arm", {"disable": ["arm.sum_keepdims"]}, "Did you mean 'arm.sum_keepdim'"),
        ("arm", {"enable": ["samsung.fuse_conv_activation"]}, "may serve another target"),
        ("arm", {"enable": [CORE], "disable": [CORE]}, "both enabled and disabled"),
        (
            "arm",
            {"options": {CORE: {"backend_chooses": 1}}},
            "Did you mean 'backend_chooses_layout'",
        ),
        ("arm", {"on_failure": "ignore"}, "'raise' or 'rollback'"),
        (42, {}, "a Partitioner instance"),
    ],
)
def test_a_wrong_request_says_the_way_out(target, options, message):
    with pytest.raises(PasskitError, match=message):
        plan(target, **options)


def test_a_factory_must_be_an_address_or_a_callable():
    with pytest.raises(PasskitError, match="module:attribute"):
        PassSpec("acme.a", "acme.passes.A")
