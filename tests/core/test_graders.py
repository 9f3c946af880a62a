"""The maths, choice and exact graders, on answers whose verdict can be seen by eye."""

import pytest

from graders import choice, exact, maths


def boxed(gold, latex, **fields):
    return maths.grade({"answer": gold} | fields, rf"So it is $\boxed{{{latex}}}$.")


@pytest.mark.parametrize(
    ("gold", "same", "other"),
    [
        ("2^{-70}", r"\frac{1}{4^{35}}", "2^{-90}"),
        (r"\frac{1}{5^{30}}", "25^{-15}", r"\frac{1}{11^{40}}"),
        (r"\frac{1}{2019!}", r"\frac{2020}{2020!}", r"\frac{1}{2020!}"),
        ("e^{-100}", r"\frac{1}{e^{100}}", "e^{-101}"),
        ("1-2^{-70}", r"\frac{2^{70}-1}{2^{70}}", "1-2^{-71}"),
        ("(1, 2, 3^{-50})", "(1, 2, 9^{-25})", "(1, 2, 3^{-51})"),
        ("2^{-70}x", r"\frac{x}{2^{70}}", "2^{-71}x"),
        ("0.00000002", r"2 \times 10^{-8}", "0.00000003"),
        ("0", "0.0", "0.0000001"),
        (r"1.6 \times 10^{-19}", r"16 \cdot 10^{-20}", r"1.7 \times 10^{-19}"),
        ("2^{1009}", r"2 \cdot 4^{504}", r"2 \cdot 4^{504} + 1"),
        (r"6.02 \times 10^{23}", r"602 \cdot 10^{21}", "602000000000000000000001"),
        ("100000000000000000001", "10^{20}+1", "100000000000000000000.0"),
        (r"\frac{1}{3}", "0.333333", "0.333"),
        (r"\frac{1}{30}", "0.033333", "0.033"),
        (r"\frac{1}{3000000000}", "0.0000000003333", "0.0000000003"),
        (r"\sqrt{2}+\sqrt{3}", r"\sqrt{5+2\sqrt{6}}", r"\sqrt{10}"),
        (r"\frac{x+3}{10}", "0.1(x+3)", "0.1(x+4)"),
        (r"\frac{11\pi}{10}", r"1.1\pi", r"1.2\pi"),
    ],
)
def test_values_are_told_apart_at_any_size(gold, same, other):
    assert boxed(gold, same) and not boxed(gold, other)


@pytest.mark.parametrize(
    ("gold", "same", "other"),
    [
        ("no", r"\text{No}", "on"),
        (r"\text{east}", "East", "seat"),
        (r"\text{Evelyn}", "Evelyn", "Evenly"),
        ("no solution", r"\textbf{No solution.}", "on solution"),
        ("ACB", r"\text{ACB}", "ABC"),
        ("xy", "yx", "xz"),
        ("ab", r"b \cdot a", "a"),
    ],
)
def test_a_word_is_not_a_product_of_its_letters(gold, same, other):
    assert boxed(gold, same) and not boxed(gold, other)


@pytest.mark.parametrize(
    ("gold", "same", "other"),
    [
        (r"k_{\min }=n^{2}+n", "n^2+n", "n^2-n"),
        (r"k_{\max }=n^{2}+n", "k = n(n+1)", "k = n^2"),
        (r"k=n+2", r"k_{\text{max}} = 2+n", r"k_{\max} = n"),
        ("12.5%", "12.5", "125"),
        (r"12.5\%", "0.125", r"0.125\%"),
        (r"30^{\circ}, 45^{\circ}", "45°, 30°", "45°, 60°"),
        (r"(-\infty, 2)", "k < 2", r"k \le 2"),
        ("(0, 3]", r"0 < t \le 3", "0 < t < 3"),
        (r"0, \frac{1+\sqrt{5}}{2}, \frac{1-\sqrt{5}}{2}", r"0, \frac{1 \pm \sqrt{5}}{2}", r"\frac{1 \pm \sqrt{5}}{2}"),
        ("(1, 4), (-1, 4), (1, -4), (-1, -4)", r"(\pm 1, \pm 4)", r"(\pm 1, 4)"),
        ("g(x)=3x", r"g(x) = 3x \text{ for all } x", r"g(x) = 3x \text{ for even } x, 0"),
        ("2", "+2", r"\pm 2"),
        (r"\frac{a b}{4}", r"\frac{1}{4} ab", r"\frac{1}{4} a"),
        (r"\frac{x h}{3}", r"\frac{1}{3} x h", r"\frac{x}{3}"),
        ("2n", r"2n \text{ moves}", "2"),
        (r"\frac{1}{3} a h", r"\frac{ah}{3}", r"\frac{a}{3}"),
        ("x=5", "5 cm", "6 cm"),
        ("2e-1", "-1 + 2e", "0.2"),
    ],
)
def test_usual_ways_to_write_an_answer_are_right(gold, same, other):
    assert boxed(gold, same) and not boxed(gold, other)


@pytest.mark.parametrize(
    ("gold", "same", "other"),
    [
        ("12.0", "12", "120"),
        ("1,200", "1200", "1, 200"),
        ("1,200.50", "1200.5", "1200"),
        ("$1,200", r"\$1{,}200", "200"),
        ("1e-05", "10^{-5}", "e - 5"),
        ("1.2E+20", r"12 \cdot 10^{19}", "120000000000000000001"),
        ("TRUE", r"\text{true}", "false"),
    ],
)
def test_a_gold_may_be_a_spreadsheets_text(gold, same, other):
    assert boxed(gold, same) and not boxed(gold, other)


def test_a_tolerance_holds_for_numbers_however_they_are_written():
    assert boxed("1,200", "1,200.4", tolerance=0.5) and not boxed("1,200", "1201", tolerance=0.5)
    assert boxed("3.1", r"\frac{22}{7}", tolerance=0.1) and boxed("3.1", "3.2", tolerance=0.1)
    assert not any(boxed("3.1", latex, tolerance=0.1) for latex in (r"\infty", "x", r"\frac{0}{0}"))
    assert maths.grade({"answer": "4.2%", "tolerance": 0.1}, "4.17%")


@pytest.mark.parametrize(
    ("gold", "answer", "right"),
    [
        ("2, 9", r"They are $\boxed{9}$ and $\boxed{2}$.", True),
        ("2, 9", r"$x = \boxed{2}$ or $x = \boxed{9}$", True),
        ("2, 9", r"The sum is \boxed{11}. The least is \boxed{2}. The greatest is \boxed{9}.", True),
        ("2, 9", r"First \boxed{2}, then \boxed{9}. In all, \boxed{2} and \boxed{9}.", True),
        ("2, 9", r"First \boxed{2}. In all, \boxed{2, 9}.", True),
        ("(1, 2), (3, 4)", r"\boxed{(3, 4)}, \boxed{(1, 2)}", True),
        ("(2, 9)", r"$x = \boxed{2}$, $y = \boxed{9}$", True),
        ("(2, 9)", r"$x = \boxed{9}$, $y = \boxed{2}$", False),
        ("2, 9", r"\boxed{9}", False),
        ("2, 9", r"\boxed{5}, \boxed{2} and \boxed{9}", False),
        ("2, 9", r"\boxed{2}, no wait, \boxed{9}", False),
        ("2,900", r"\boxed{2} and \boxed{900}", False),
    ],
)
def test_several_boxes_may_make_up_a_gold_of_several_parts(gold, answer, right):
    assert maths.grade({"answer": gold}, answer) == right


@pytest.mark.parametrize(
    "between",
    [" or ", "$ or $x = ", r" \quad \text{or} \quad ", "\n$$\nor\n$$\n", ". Or maybe ", " if odd, or ", " and ", ", "],
)
def test_a_hedge_between_two_boxes_is_wrong(between):
    assert not any(maths.grade({"answer": gold}, rf"\boxed{{2}}{between}\boxed{{9}}") for gold in ("2", "9"))


@pytest.mark.parametrize(
    "before",
    [
        r"\boxed{2}, no wait, ",
        r"\boxed{2}, or rather ",
        r"\boxed{9} or ",
        r"\boxed{\frac{18}{2}}, or ",
        r"The side is \boxed{3} and the area is ",
        r"$s = \boxed{3}$, $A = ",
        r"So $x$ is \boxed{4} or \boxed{5}. Their sum is ",
        r"There are \boxed{3} red or blue ones, so in all ",
        "$$\\boxed{s = 3}$$\n$$",
        r"In \boxed{}, ",
    ],
)
def test_corrections_repeats_and_earlier_results_leave_the_last_box_right(before):
    assert maths.grade({"answer": "9"}, before + r"\boxed{9}")


def test_a_box_may_hold_braces_and_must_close():
    assert maths.boxes(r"} \boxed{\frac{1}{2} \}} and \boxed{9") == [("} ", r"\frac{1}{2} \}")]


@pytest.mark.parametrize(
    ("grader", "gold", "inside", "right"),
    [
        (maths, "21", "21", True),
        (maths, "21", "\nThere are 21 days.\n", True),
        (maths, "21", "21 fortnights", True),
        (maths, "21", r"$\boxed{21}$", True),
        (maths, r"\sqrt{12}", r"2\sqrt{3}", True),
        (maths, "2", r"2\sqrt{3}", False),
        (maths, "21", "20 or 21", False),
        (maths, "5", "21", False),
        (choice, "D", " d ", True),
        (choice, "D", "(D) Neon", True),
        (choice, "B", "D", False),
        (exact, "Oslo", "\nOslo\n", True),
        (exact, 21.0, "21", True),
        (exact, "Oslo", "oslo", False),
    ],
)
def test_the_last_answer_tags_hold_the_answer(grader, gold, inside, right):
    answer = f"<answer>B</answer> was a guess, as was \\boxed{{5}}.\n<answer>{inside}</answer>"
    assert grader.grade({"answer": gold}, answer) == right


def test_an_exact_gold_may_itself_hold_tags():
    assert exact.grade({"answer": "<answer>1</answer>"}, "<answer>1</answer>")


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        ("The correct option is **D**.", "D"),
        ("The best choice is (A) because it is inert.", "A"),
        ("Correct option: d", "D"),
        ("The right one would be option D.", "D"),
        ("The answer to this question is D.", "D"),
        ("The answer must be D", "D"),
        ("So the answer is therefore D.", "D"),
        ("Final answer - D", "D"),
        ("The answer is B. No: the correct option is D.", "D"),
        ("Option A is correct.", "A"),
        ("B is not correct. Therefore, **(D)** is the best answer.", "D"),
        ("I would choose D.", "D"),
        ("I'll go with option A.", "A"),
        ("Option D", "D"),
        ("Answer: D. Option B is correct only for gases.", "D"),
        ("The incorrect option is B.", None),
        ("Another option is B.", None),
        ("Option (B) is incorrect.", None),
        ("Neither A nor B is correct.", None),
        ("I would not choose B.", None),
        ("A is correct. B is correct.", None),
        ("The correct option is a noble gas.", None),
        ("The answer is B or D.", None),
        (r"$\boxed{B}$ or $\boxed{D}$", None),
    ],
)
def test_a_choice_may_be_worded_in_many_ways(answer, letter):
    assert choice.chosen(answer) == letter


@pytest.mark.parametrize(
    ("right", "wrong", "answer"),
    [
        ("294", "14", "The answer is **294**. You can check it: 14 x 20 = 280, and 14 x 1 = 14."),
        ("294", "280", "**294**\n\nThis is 280 plus 14."),
        ("294", "21", "First 14 x 20 = 280.\n\n**Final answer:**\n294\n\nAsk me about 21 if you like."),
        ("105", "6", "111 - 6 = 105\n\nSo Kelly needs to give away 105 games to have 6 games left."),
        ("36", "40", "So, he paid $36 for the 2 shirts after the 40% discount."),
        ("16", "9", "So, the sum is:\napples = a + 9\napples = 7 + 9\n\nHe has 16 apples."),
        ("35834", "943", "28,290 + 7,544 = 35,834\n\nTherefore, 943 times 38 equals 35,834."),
        ("2", "1", 'It appears once. Wait. The correct answer is that the letter "i" appears twice in "engineering."'),
        ("-3", "3", "The temperature is -3 degrees."),
        ("1/2", "2", "The chance is 1/2."),
        (r"\frac{\pi}{2}", "2", r"The answer is $\frac{\pi}{2}$."),
        ("Vienna", "Austria", "The capital of Austria is Vienna. It is a large city."),
        ("teeth", "tooth", 'The plural of "tooth" is "teeth."'),
        ("silicon", "Si", "The element with the chemical symbol Si is **Silicon**."),
        ("Tuesday", "Sunday", "22 May is a Sunday.\nSunday + 2 days = Tuesday.\n\nTherefore, 22 July is a Tuesday."),
    ],
)
def test_an_answer_with_no_box_is_the_one_that_the_reply_concludes(right, wrong, answer):
    prompt = "Of 14, 21, 6, 2, 40, 943 and 38?"
    assert [maths.grade({"prompt": prompt, "answer": gold}, answer) for gold in (right, wrong)] == [True, False]


@pytest.mark.parametrize("answer", ["It is Vienna or Graz.", "The capital is not Vienna."])
def test_a_hedge_or_a_denial_in_words_is_wrong(answer):
    assert not maths.grade({"answer": "Vienna"}, answer)


@pytest.mark.parametrize("space", [r"\,", "{,}", r",\!", r"\ ", " ", "\u202f", ","])
def test_a_numbers_digits_may_be_grouped(space):
    for answer in (rf"\boxed{{86{space}400}}", f"So a day has 86{space}400 seconds."):
        assert [maths.grade({"answer": gold}, answer) for gold in ("86400", "486", "400")] == [True, False, False]


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        ("答案是 C", "C"),
        ("答案\uff1aB。", "B"),
        ("Answer: `B`", "B"),
        ("The correct answer is:\n\n- **B**", "B"),
        ("**A. Copper**\n\nIts electrons move freely.", "A"),
        ("### Answer\nD", "D"),
        ("La respuesta es C.", "C"),
        ("A. Copper conducts.\nB. Glass does not.", None),
    ],
)
def test_a_choice_may_be_in_markup_or_another_language(answer, letter):
    assert choice.chosen(answer) == letter
