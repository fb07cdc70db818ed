"""Convert a bAbI file to Coconut's format: python -m experiments.babi qa2_train.txt > train.json"""

import json
import sys
from pathlib import Path


def convert_stories(text: str) -> list[dict]:
    """The question follows the story so far, and the steps are its supporting sentences."""
    items = []
    story: dict[str, str] = {}
    for line in filter(str.strip, text.splitlines()):
        number, sentence = line.split(maxsplit=1)
        if number == "1":
            story = {}
        if "\t" in sentence:
            question, answer, supporting_numbers = map(str.strip, sentence.split("\t"))
            steps = [story[supporting] for supporting in supporting_numbers.split()]
            question = " ".join([*story.values(), question])
            items.append({"question": question, "steps": steps, "answer": answer})
        else:
            story[number] = sentence.strip()
    return items


if __name__ == "__main__":
    print(json.dumps(convert_stories(Path(sys.argv[1]).read_text(encoding="utf-8"))))
