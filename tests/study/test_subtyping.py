import pytest
from pydantic import ValidationError

from hpc_assets.study.model import Study


def study(subtyping=None, home=None, **others):
    cohorts = {"home": {"slides": "a", "subtypes": "l.csv"} | (home or {})} | others
    return Study.model_validate({"discovery": "home", "cohorts": cohorts, "subtyping": subtyping})


def test_a_cohort_departs_from_the_shared_settings_and_so_do_its_comparisons():
    biopsies = {"slides": "b", "subtyping": {"mpp": "0.5", "region": ["3", "1"], "call": "forest"}}
    compare = [{"adversarial": "false"}, {"mpp": "0.5"}]
    home, away = study({"compare": compare}, away=biopsies).subtype_plans.values()
    assert [v.name for v in home.variants] == ["2um_adversarial", "2um_plain", "0.5um_adversarial"]
    assert [v.name for v in away.variants] == ["0.5um_adversarial", "0.5um_plain"]
    assert (home.has_region, home.has_forest) == (False, False)
    assert (away.region, away.has_region, away.has_forest) == ((1, 3), True, True)


def test_one_cohort_has_no_adversary_and_no_labels_give_no_plan():
    assert study().subtype_plans["home"].variants[0].name == "2um_plain"
    assert study(home={"subtypes": None}).subtype_plans == {}


@pytest.mark.parametrize(
    ("subtyping", "home", "message"),
    [
        ({"region": "all"}, None, "outlines, tissue, or a list of HPCs"),
        ({"compare": [{}]}, None, "give mpp, adversarial or both"),
        ({"network": "small", "weights": "w.pth"}, None, "for a timm network"),
        (None, {"subtyping": {"call": "forest"}}, "only another cohort can have a forest"),
    ],
)
def test_settings_that_cannot_work_are_explained(subtyping, home, message):
    with pytest.raises(ValidationError, match=message):
        study(subtyping, home)
