import re

import pytest

from tests.report.made_up_answers import EARLIER, described, guessed, review_tables
from tests.report.test_page import HOSTILE, NOTES, TABLES, page, whole_study


def page_with(answers):
    tables = {name: t.to_dicts() for name, t in review_tables(answers).items() if name in TABLES}
    return page(whole_study() | tables, NOTES)


def test_a_card_and_the_section_tell_what_was_said():
    shown = page_with(
        [
            described(1, {"stroma": 90, "fat": 10}, notes="Loose."),
            described(1, {"stroma": 40, "fat": 60}, assessor=2),
            described(0, {"mucin": 100}),
            described(0, {"fat": 100}, kind="consensus", label="Adipose", super_cluster="Normal"),
            *(*guessed(1, 0, 5, 0), *guessed(0, 1, 1, 1), *guessed(1, 0, 0, 4, "home")),
        ]
    )
    assert shown.text("hpc-0").startswith("HPC 0: Adipose Super-cluster Normal")
    card = shown.text("hpc-1")
    assert card.startswith("HPC 1: stroma \N{EN DASH} fat Super-cluster B")
    assert "stroma 65%, fat 35%. Mean of 2 assessors." in card
    assert "overlap by 50%, and differ on the main tissue" in card
    assert "Loose." in card
    # The exact lower limit of 5 in 5 is 0.025 ** (1 / 5).
    assert ["a, assessor 1", "5 of 5", "100% (47.8% to 100%)"] in shown.rows("hpc-1")
    first, _, home, other, between = shown.rows("review")
    assert first[:3] == ["HPC 0 Adipose", "fat\N{NO-BREAK SPACE}100%", "Consensus"]
    assert home == ["home", "assessor 1", "0 of 4", "4", "0% (0% to 60.2%)", "0 of 1", "3.5"]
    assert (other[2], other[5]) == ("6 of 7", "1 of 2")
    assert between == ["a and home", "assessor 1", "1", "\N{EN DASH}", "100%", "0%"]
    assert "Described HPCs: 2 of 2. With a consensus: 1." in shown.text("review")
    assert "Super-cluster Normal 0 Adipose" in shown.text("cards")
    assert set(shown.values("href")) <= {f"#{each}" for each in shown.values("id")}


def test_mistakes_between_related_hpcs_are_shown_with_their_counts():
    answers = review_tables(guessed(1, 0, 5, 5, "home"))
    tables = {name: table.to_dicts() for name, table in answers.items() if name in TABLES}
    related = {"n_pairs": 1, "n_questions": 10, "n_wrong": 5, "error_rate": 0.5, "low": 0.2}
    others = {"n_pairs": 3, "n_questions": 40, "n_wrong": 4, "error_rate": 0.1, "low": 0.03}
    tables["odd_one_out_relations"] = [
        {"relation": "paga_neighbours", "high": 0.8, "other_high": 0.2, "p": 0.012}
        | related
        | {f"other_{name}": value for name, value in others.items()},
        {"relation": "same_super_cluster", "high": 0.8, "other_n_questions": 0} | related,
    ]

    shown = page(whole_study() | tables, NOTES)

    near, far = "50% (20% to 80%)\n5 of 10, in 1 pair", "10% (3% to 20%)\n4 of 40, in 3 pairs"
    assert shown.rows("review")[-2:] == [
        ["home", "PAGA neighbours", near, far, "0.012"],
        ["home", "Same super-cluster", near, "no questions", "\N{EN DASH}"],
    ]
    assert "Mantel test" in shown.text("methods")


def test_peoples_text_stays_text():
    texts = dict.fromkeys(("label", "super_cluster", "notes"), HOSTILE)
    answers = [described(1, {HOSTILE: 100}, HOSTILE, **texts), *guessed(1, 0, 1, 0, "a", HOSTILE)]
    shown = page_with(answers)
    assert "script" not in {tag for tag, _ in shown.elements}
    for part in ("review", "robustness", "survival", "shap", "immune", "gsea", "cards"):
        assert HOSTILE in shown.text(part)
    assert shown.text("hpc-1").count(HOSTILE) == 5


def test_without_answers_about_these_hpcs_there_is_only_a_pointer():
    earlier = [described(0, {"fat": 100}, clustering=EARLIER)]
    shown = page_with([*earlier, *guessed(0, 1, 1, 0, clustering=EARLIER)])
    assert shown.html == page(whole_study(), NOTES).html
    assert "review" not in shown.values("id")
    assert "run hpc review" in shown.text("maps")


@pytest.mark.parametrize(
    ("groups", "maps", "methods"),
    [
        ([], "no one in this study has reviewed", "were not reviewed"),
        ([""], "descriptions settle on none", "descriptions settled on none"),
        (["x"], "1 of 2 HPCs, and the rest keep the automatic proposal.", "and for 1 HPC the one"),
        (["x", "x"], "the super-cluster of 2 of 2 HPCs.", "gave 2 super-clusters. These were"),
    ],
)
def test_the_words_follow_the_state_of_the_review(groups, maps, methods):
    answers = [described(n, {"fat": 100}, super_cluster=name) for n, name in enumerate(groups)]
    shown = page_with(answers or guessed(0, 1, 1, 0))
    assert maps in shown.text("maps")
    assert methods in shown.text("methods")
    assert ("odd-one-out" in shown.text("methods")) == (not groups)
    assert ("Assessors described" in shown.text("methods")) == bool(groups)
    assert ("Agreement was not measured" in shown.text("review")) == bool(groups)
    assert not re.search(r"\bnan\b|>None<", re.sub(r'src="[^"]*"', "", shown.html))
