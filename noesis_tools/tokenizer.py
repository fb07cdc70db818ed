"""A word-level tokenizer: text to words and sentences, and words back to text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise

STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
INVISIBLE = re.compile(
    r"[\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f\uffa0]"
)  # besides category Cf
UNSPACED_SCRIPTS = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff"  # Thai, Chinese, ...
COMBINING_MARKS = r"\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0981-\u0dff"
LETTERS = rf"(?:[^\W{UNSPACED_SCRIPTS}]+|[{COMBINING_MARKS}])+"
DECIMAL = r"\d+\.\d+|\.(?<![\w.]\.)\d+"  # 3.5 and .5
WORD = re.compile(rf"{DECIMAL}|{LETTERS}|\S")  # in an unspaced script, each character is a word
GROUPED_NUMBER = re.compile(r"(?<!\d)(?<!\d[,.])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)(?:\.\d+)?")

SENTENCE_END = re.compile(r"""[?!।؟。][.?!"')]*|\.["')]*(?=\s|[A-Z][a-z])|\n\s*\n""")
ABBREVIATION = re.compile(r"(?i)(\.[a-z]|\b(mrs?|ms|dr|prof|st|mt|jr|vs|etc|approx|lbs?|ft))\.$")
SENTENCE_START = re.compile(r"\s+(How|What|When|Where|Which|Who|Why|Is|If|The|He|She|It|They)\b")


def normalize_character(character: str) -> str:
    if unicodedata.category(character) == "Cf" or INVISIBLE.match(character):
        return ""
    if unicodedata.decomposition(character).startswith(("<super>", "<sub>", "<fraction>")):
        return character  # NFKC would turn 2³ into 23
    return unicodedata.normalize("NFKC", character).translate(STRAIGHT_QUOTES)


def normalize_text(text: str) -> str:
    """Give one encoding to texts that look the same. Letter case is kept."""
    if text.isascii():
        return text
    table = {ord(character): normalize_character(character) for character in set(text)}
    return unicodedata.normalize("NFC", text.translate(table))


def split_words(text: str) -> list[str]:
    """Case-folded words, numbers and punctuation marks. `42,500` becomes `42500`."""
    text = normalize_text(text).casefold()
    if "," in text:
        text = GROUPED_NUMBER.sub(lambda number: number[0].replace(",", ""), text)
    return WORD.findall(text)


def segment_text(text: str) -> list[str]:
    """The text of each sentence. Line breaks separate sentences only where nothing else does."""
    text = normalize_text(text).strip()
    boundaries = [0]
    for match in SENTENCE_END.finditer(text):
        end = match.end()
        is_abbreviation = ABBREVIATION.search(text, end - len("approx."), end)
        if not is_abbreviation or SENTENCE_START.match(text, end):
            boundaries.append(end)
    pieces = [text[start:end].strip() for start, end in pairwise([*boundaries, len(text)])]
    sentences = [piece for piece in pieces if piece]
    if len(sentences) != 1:
        return sentences
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    is_wrapped = text[0].isupper() and any(line[0].islower() for line in lines)
    return sentences if is_wrapped else lines


def split_sentences(text: str) -> list[list[str]]:
    return [split_words(sentence) for sentence in segment_text(text)]


def collect_spellings(answers: Iterable[str]) -> dict[str, str]:
    """Map each word to its most frequent spelling, with any leading space. Where the previous
    word changes the spelling, as in `-5`, the bigram has an entry too."""
    spelling_pattern = re.compile(rf" ?(?:{GROUPED_NUMBER.pattern}|{WORD.pattern})")
    bigram_counts: Counter[tuple[str, str]] = Counter()
    for answer in answers:
        bigram_counts.update(
            pairwise(["", *spelling_pattern.findall(f" {normalize_text(answer)}")])
        )
    spellings: dict[str, str] = {}
    bigram_spellings: dict[tuple[str, str], str] = {}
    for bigram, _ in bigram_counts.most_common():
        previous, word = ("".join(split_words(spelling)) for spelling in bigram)
        spellings.setdefault(word, bigram[1])
        bigram_spellings.setdefault((previous, word), bigram[1])
    for (previous, word), spelling in bigram_spellings.items():
        if spelling != spellings[word]:
            spellings[f"{previous} {word}"] = spelling
    return spellings


def join_words(words: Iterable[str], spellings: Mapping[str, str]) -> str:
    """The inverse of `split_words`, given the result of `collect_spellings`."""
    text = ""
    for previous, word in pairwise(["", *words]):
        text += spellings.get(f"{previous} {word}") or spellings.get(word) or f" {word}"
    return text.strip()
