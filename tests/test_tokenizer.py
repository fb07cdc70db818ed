"""Text to words and sentences, and words back to text."""

import textwrap
import time

import pytest

from noesis_tools.tokenizer import collect_spellings, join_words, split_sentences, split_words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$18,250, or 1,000,000.75", "$ 18250 , or 1000000.75"),
        ("9*.25=2.25", "9 * .25 = 2.25"),
        ("done.5 left...5", "done . 5 left . . . 5"),
        ("n,n", "n , n"),
        ("1,2,3", "1 , 2 , 3"),
        ("4,5,600 7,100,20 0,125 1,2345", "4 , 5 , 600 7 , 100 , 20 0 , 125 1 , 2345"),
        ("5² 52 2¼ x₁", "5² 52 2¼ x₁"),
        ("１２ ﬁsh", "12 fish"),
        ("Zoe\u0308\u2019s\u00a0c\u200ba\u2060t", "zoë ' s cat"),
        ("แมว", "แ ม ว"),
    ],
)
def test_split_words(text, expected):
    assert split_words(text) == expected.split()


@pytest.mark.parametrize(
    "sentences",
    [
        ["Pay 3.5 now. ", "Or .5 of 1,200. ", "Why?"],
        ["A is above B. ", "B is above C. ", "Is A above C?"],
        ["tom is a wug. ", "every wug is a fep. ", "is Tom a fep?"],
        ["Tom is a wug.", "Every wug is a fep.", "Why?"],
        ["Mrs. Lee met Dr. Roy at 9 a.m. today. ", "Who leads the U.K. Treasury, e.g. now?"],
        ["It opens at 9 a.m. ", "When does example.org close?"],
        ["Hm... ", 'Ask "Who?" ', "(Why?!)"],
        ["Том — кот. ", "Кто ТОМ?"],
        ["猫是动物。", "是吗？", "是"],
        ["राम बिल्ली है। ", "कौन?"],
        ["Tom is a wug\n", "Every wug is a fep\r\n", "Is Tom a fep?\n"],
        ["tom is a wug\n", "is tom a wug"],
        ["A title\n\n", "Ann calls\nBob. ", "Why?"],
        ["How many coins does\nAnn give to\nher son?"],
        ["Ann has " + "very " * 100 + "many hens."],
        [],
    ],
    ids=lambda sentences: "".join(sentences)[:30],
)
def test_split_sentences(sentences):
    assert split_sentences("".join(sentences)) == [split_words(text) for text in sentences]


def test_line_wrapping_does_not_change_sentences():
    text = "Mr. Fox gives Ann 1,500 coins. Ann pays Bob 0.75 of them. How many has Ann left?"
    for width in range(6, len(text)):
        assert split_sentences(textwrap.fill(text, width)) == split_sentences(text)


@pytest.mark.parametrize("unit", [" ", "\n", ".", "1", "1,000,", "a.", '."', "é"])
def test_repetitive_text_takes_linear_time(unit):
    start = time.process_time()
    split_sentences(f"a{unit * 30_000}b")
    assert time.process_time() - start < 1


def test_join_words_restores_the_spelling_of_answers():
    answers = [
        "5",
        "-5",
        "2 5",
        "2/5",
        "Tom is a wug.",
        "Wug",
        "猫是动物",
        "It's $5",
        "n,e",
        "7,250",
    ]
    spellings = collect_spellings(answers)
    assert [join_words(split_words(answer), spellings) for answer in answers] == answers
    assert join_words(["unseen", "words"], spellings) == "unseen words"
