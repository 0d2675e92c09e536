import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlhf.rewards import math_answer
from rlhf.rewards.failures import RewardFailure
from tests.scoring import load, score


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("25*50 = <<25*50=1250>>1250.\n#### 1,250", "work 7\n#### 1,250", 1),
        ("25*50 = <<25*50=1250>>1250.\n#### 1,251", "work 1251\n#### 1,250", 0),
        ("It costs $5 and $3, so $8.\n#### 9", "8", 0),
        ("There are 1250.0 seats.", "#### 1,250", 1),
        ("The answer is -3.", "-3", 1),
        ("The answer is 3.", "-3", 0),
        ("#### $18", 18, 1),
        ("#### 18 dollars\nI hope that helps with part 2.", 18, 1),
        ("#### Step 1\nAdd them to get 12", "12", 1),
        ("#### 1. Add\nThat gives 12", "12", 1),
        (r"So \boxed{\frac{1}{2}}, as in step 3.", "0.5", 1),
        (r"\boxed{\frac{\sqrt{4}}{4}}", "1/2", 1),
        (r"\boxed{3}, no wait: \boxed{4}", "4", 1),
        (r"\boxed{3}, no wait: \boxed{4}", "3", 0),
        (r"\boxed{x^2 + 2x + 1}", r"Expand it to get $\boxed{(x+1)^2}$.", 1),
        (r"\boxed{2}", r"2\sqrt{3}", 0),
        ("#### **1 000**", "1000", 1),
        ("(1,2)", "(1,2)", 1),
        ("\\boxed{18}\n#### In summary\nok", "18", 1),
        ("#### 3) Conclusion\nSo the answer is 18", "3", 0),
        ("#### 2 eggs in 18 days", "2", 1),
        ("#### 2 eggs in 18 days", "18", 0),
        (r"\boxed{on}", "no", 0),
        (r"So \boxed{\text{No}}", "no", 1),
        (r"\boxed{1\,000}", "1e3", 1),
        ("0.00001", 1e-5, 1),
        ("7", ["6", "7"], 1),
        ("I cannot say.", "0", 0),
        ("", "0", 0),
        (r"\boxed{2\sqrt{3} \text{ units}}", r"2\sqrt{3}", 1),
        (r"\boxed{2\sqrt{3} \text{ units}}", "2", 0),
        (r"\boxed{2\sqrt{3} units}", r"2\sqrt{3}", 1),
        (r"\boxed{5 \text{ cm}^2}", "5", 1),
        (r"\boxed{\$1,250 \text{ per day}}", "1250", 1),
        (r"\boxed{18\,\mathrm{km}}", "18", 1),
        (r"\boxed{\frac{3}{4} \text{ of the cake}}", "0.75", 1),
        (r"\boxed{50\%}", "50", 1),
        (r"\boxed{90^\circ}", "90", 1),
        (r"\boxed{64}", "27 and 64", 0),
        (r"\boxed{64, 27}", "27 and 64", 1),
        (r"\boxed{27 \text{ and } 64}", "27 and 64", 1),
        (r"\boxed{4} and \boxed{9}", "4, 9", 1),
        (r"$x = \boxed{4}$ or $x = \boxed{9}$", "9, 4", 1),
        (r"\boxed{1}, \boxed{4} and \boxed{9}", "4, 9", 0),
        (r"\boxed{4} and \boxed{9}", "9", 1),
        (r"\boxed{4} and \boxed{9}", "4", 0),
        (r"\boxed{9}", r"They are $\boxed{4}$ and $\boxed{9}$.", 0),
        ("<think>We get 21</think><answer>35</answer>", "35", 1),
        ("<think>We get 21</think><answer>35</answer>", "21", 0),
        (r"<think>\boxed{21}, no</think>It is 35.", "21", 0),
        (r"<answer>\boxed{35}</answer>", "35", 1),
        ("<answer> She has 35 eggs. </answer>", "35", 1),
        ("<answer>yes</answer>", "Yes", 1),
        (r"Answer: 2\sqrt{3}", r"2\sqrt{3}", 1),
        (r"Answer: 2\sqrt{3}", "2", 0),
        (r"**Final Answer:** $\frac{\pi}{2}$", r"\pi/2", 1),
        (r"2\sqrt{3}", "2", 0),
        (r"So we get 2\sqrt{3}.", "2", 0),
        (r"So we get 2\sqrt{3}.", r"\sqrt{12}", 1),
        ("The answer is 18, because 9 eggs cost 2 each.", "18", 1),
        ("The answer is 9 * 2 = 18 dollars.", "18", 1),
        ("To get the answer: we add.\nThe sum of 3 and 4 is 7.", "7", 1),
        ("She sells 9 eggs.\nShe makes 9 * 2 = $18 a day.", "18", 1),
        ("The answer is B.", "B", 1),
        (r"\boxed{\text{(C)}}", "C", 1),
        ("\\boxed{21}\n#### 2.", "21", 1),
        ("\\boxed{21}\n#### 2.", "2", 0),
        ("\\boxed{21}\n#### 2 Checking\nIt fits.", "21", 1),
        ("\\boxed{21}\n#### 22", "22", 1),
        (r"\boxed{0.0}", r"4.2 \times 10^{-10}", 0),
        (r"\boxed{1e-9}", "0", 0),
        (r"\boxed{4.3 \times 10^{-20}}", r"4.2 \times 10^{-20}", 0),
        (r"\boxed{4.2e-10}", r"4.2 \times 10^{-10}", 1),
        (r"\boxed{0.333333}", "1/3", 1),
        (r"\boxed{2:15}", "4:30", 0),
        (r"\boxed{04:30 \text{ p.m.}}", "4:30", 1),
        (r"\boxed{4:30 \text{ a.m.}}", "4:30 PM", 0),
        (r"\boxed{(3, \frac{\pi}{2})}", r"\left( 3, \frac{\pi}{2} \right)", 1),
        (r"\boxed{[1, 2)}", "(1,2)", 0),
        (r"\boxed{x = 5}", "5", 1),
        (
            r"\boxed{\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}}",
            r"\begin{pmatrix}1&2\\3&4.0\end{pmatrix}",
            1,
        ),
        (r"\boxed{1 \frac{1}{2}}", "1.5", 1),
        (r"\boxed{10,\!000}", "10000", 1),
        (r"\boxed{\boxed{5}}", "5", 1),
        (r"\boxed{\text{not } 9}", "9", 0),
        (r"\boxed{3 \text{ hours } 20 \text{ minutes}}", "3", 0),
        (r"Answer: 1 + \sqrt{3} meters", r"\sqrt{3}", 0),
        (r"Answer: 2 \sqrt{3} units", r"\sqrt{12}", 1),
        ("Answer: 9. Or 8.", "9", 0),
        ("<answer>In 3 days she earns 18 dollars</answer>", "3", 0),
        (r"\boxed{4}", "4abc", 0),
        (r"\boxed{2:15}", r"4\!:\!30", 0),
        (r"\boxed{12\,\mathrm{cm}^2}", "12", 1),
        (r"\boxed{9.8\,\mathrm{m/s^2}}", "9.8", 1),
        (r"\boxed{2\sqrt{3}\ \mathrm{units}}", r"2\sqrt{3}", 1),
        (r"\boxed{\log_2 3}", r"\log_{2}{3}", 1),
        (r"\boxed{\frac 1 2}", "0.5", 1),
        (r"\boxed{2^3 3^2}", "72", 1),
        (r"\boxed{5 : 12}", "5:12", 1),
        (r"\boxed{\frac{5}{12}}", "5:12", 1),
        (r"\boxed{7}", r"We have $\boxed{3}$, so the total is $\boxed{7}$.", 1),
        ("Therefore, in 4 weeks, 28 eggs are laid.", "28", 1),
        ("Total = 5 + 10\n15", "15", 1),
        ("Since the answer is a multiple of 5, we try.\nThe answer is 35.", "35", 1),
        ("Answer:\nFirst 3+4=7.\nThen 7*2=14.\nSo she has 14 apples.", "14", 1),
        ("Answer:\nyes", "yes", 1),
        ("Answer: 2√3", r"2\sqrt{3}", 1),
        ("The answer is 4π square units", "4", 0),
        ("The answer is 5! ways", "120", 1),
        ("Answer: 9\nor 8", "9", 0),
        (r"\boxed{12}", r"12^{\mathrm{th}}\text{ grade}", 1),
        ("#### Step-by-step for 3 cats\n#### A) Take 3\nThe answer is 21", "21", 1),
        ("#### Step1: go\nThe answer is 21", "21", 1),
        ("#### **1.** Setup\nTotal 21", "21", 1),
    ],
)
def test_math(response, answer, expected):
    assert math_answer.score(response, answer) == expected


@pytest.mark.parametrize(
    "form",
    ["{}", "It is {}.", "The answer is {}.", "Answer: {}", "#### {}", "<answer>{}</answer>", "\\boxed{{{}}}"],
)
@pytest.mark.parametrize(
    "candidates",
    [
        *[
            "1, 2, 9",
            "1 or 9",
            "1 and 2 and 9",
            "1; 9",
            "1 9",
            "either 1 egg or 9 eggs",
            "1 (or 9)",
            "$1 or $9",
        ],
        *[
            r"1 \text{ and } 2 \text{ and } 9",
            r"1 \text{ or 9}",
            r"1 \quad 9",
            "x = 1 or x = 9",
            "1, maybe 9",
        ],
        *["$1$, $9$", "1 egg, 9 eggs", r"\{1, 9\}", "1 | 9", r"1 \mathrm{or} 9"],
    ],
)
def test_a_list_of_candidates_equals_none_of_them(form, candidates):
    assert [math_answer.score(form.format(candidates), each) for each in ("1", "9")] == [0, 0]


@pytest.mark.parametrize(
    "form",
    [
        "{}\n",
        "- {}\n",
        "Maybe {}. ",
        "Answer: {}\n",
        "The answer is {}. ",
        "#### {}\n",
        "<answer>{}</answer>",
    ],
)
def test_candidates_that_are_each_marked_equal_none_of_them(form):
    assert [math_answer.score(form.format(1) + form.format(9), each) for each in ("1", "9")] == [0, 0]


def test_an_answer_may_be_repeated():
    assert math_answer.score("The answer is 9.\nAnswer: 9", "9") == 1


def test_a_reply_that_takes_too_long_is_wrong(monkeypatch):
    monkeypatch.setattr(math_answer, "CPU_SECONDS", 0.3)
    start = time.process_time()
    assert math_answer.score(r"\boxed{9^{9^{9}}}", "7") == 0
    assert time.process_time() - start < 20  # it takes minutes without the limit


def test_a_hung_check_scores_0_from_any_thread():
    with ThreadPoolExecutor() as thread:
        replies = [r"\boxed{9^{9^{9^{9}}}!}", "It is 42."]
        hung, right = thread.submit(score, [load(name="math")], replies, True).result()
    assert (hung.reward, right.reward) == (0, 1)


def test_a_reference_without_a_value_is_a_failure_not_a_wrong_answer():
    with pytest.raises(RewardFailure, match="no value"):
        math_answer.score("3", "???")


@pytest.mark.parametrize("word", ["and also", "then", "else", "as well as", "to"])
def test_any_words_between_two_values_in_a_box_make_them_candidates(word):
    assert [math_answer.score(rf"\boxed{{9 \text{{ {word} }} 8}}", each) for each in ("9", "8")] == [0, 0]
