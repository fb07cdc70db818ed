"""Do the default flags learn other text? Four generated tasks, and each dataset in --data.

Baselines, through --flags: no thoughts is "--max-thoughts 1 --written-steps 0", the answer alone
is "--written-steps 0", and one attention head is "--heads 1".
"""

import json
import random
from argparse import Namespace
from itertools import pairwise
from pathlib import Path

import train_graph
from experiments import runner
from experiments.runner import Result
from noesis_tools.texts import Texts

NUMBERS = ["zero", "one", "two", "three", "four", "five", "six"]
RIVERS = [start + end for start in "bdfgklmn" for end in ("ork", "ump", "ish", "azz", "eel")]
FORMS = "The {1} is fed by the {0}.", "Into {1} flows {0}."
PEOPLE = ["Ann", "Bob", "Cat", "Dan", "Eve", "Fay"]
OBJECTS = ["apple", "ball", "cup", "key", "map"]
VERBS = ["gave", "handed", "passed"]
# A question about an event (giver, receiver, object), the roles that it states, and the one asked.
ROLE_QUESTIONS = [
    ("Who gave the {2} to {1}?", (1, 2), 0),
    ("Who did {0} give the {2} to?", (0, 2), 1),
    ("What did {0} give to {1}?", (0, 1), 2),
    ("Who received the {2}?", (2,), 1),
    ("Who gave the {2}?", (2,), 0),
]
TINY_FLAGS = "--written-steps 1 --stage-steps 1 --coconut-steps 1 --control-steps 1 --batch 2"
TINY_FLAGS += " --finish-batch 2 --layers 1 --width 16"


def sample_rivers(rng: random.Random) -> dict:
    """Reachability at depths 2 to 5, in two forms of sentence, with the object first."""
    depth = rng.randint(2, 5)
    names = rng.sample(RIVERS, 2 * depth + 2 + rng.randint(2, 8))
    sides = names[: depth + 1], names[depth + 1 : 2 * depth + 2]
    edges = [edge for side in sides for edge in pairwise(side)]
    steps = [rng.choice(FORMS).format(*edge) for edge in edges[:depth]]
    first, second = rng.sample([side[-1] for side in sides], 2)
    for name in names[2 * depth + 2 :]:
        side = rng.choice(sides)
        edges.append((rng.choice(side), name))
        side.append(name)
    facts = " ".join(rng.choice(FORMS).format(*edge) for edge in rng.sample(edges, len(edges)))
    question = f"{facts} Does {names[0]} reach {first} or {second}?"
    return {"question": question, "steps": steps, "answer": f"It reaches {names[depth]}."}


def sample_sums(rng: random.Random) -> dict:
    """A chain of 8 sums modulo 7."""
    total = rng.randrange(7)
    question = f"Start with {NUMBERS[total]}."
    steps = []
    for term in rng.choices(range(7), k=8):
        question += f" Add {NUMBERS[term]}."
        steps.append(f"{NUMBERS[total]} plus {NUMBERS[term]} is {NUMBERS[(total + term) % 7]}.")
        total = (total + term) % 7
    return {"question": f"{question} What is the result?", "steps": steps, "answer": NUMBERS[total]}


def sample_words(rng: random.Random) -> dict:
    """One hop among 2,000 words, with no steps."""
    pairs = [[f"w{name}" for name in rng.sample(range(2000), 2)] for _ in range(4)]
    facts = " ".join(f"{a} likes {b}." for a, b in pairs)
    subject, answer = rng.choice(pairs)
    return {"question": f"{facts} Who does {subject} like?", "answer": answer}


def sample_roles(rng: random.Random) -> dict:
    """Who gave what to whom. The last event that matches the question answers it."""
    events = [(*rng.sample(PEOPLE, 2), rng.choice(OBJECTS)) for _ in range(rng.randint(2, 6))]
    facts = [f"{a} {rng.choice(VERBS)} the {item} to {b}." for a, b, item in events]
    event = rng.choice(events)
    form, stated, asked = rng.choice(ROLE_QUESTIONS)
    index = max(i for i, other in enumerate(events) if all(other[r] == event[r] for r in stated))
    question = " ".join([*facts, form.format(*event)])
    return {"question": question, "steps": [facts[index]], "answer": events[index][asked]}


GENERATORS = {
    "rivers": sample_rivers,
    "sums": sample_sums,
    "words": sample_words,
    "roles": sample_roles,
}


def measure(name: str, seed: int, args: Namespace) -> Result:
    output_name = runner.convert_to_filename(f"{name} {args.flags} seed{seed}")
    output_directory = runner.get_directory(args) / "texts" / output_name
    data_directory = output_directory if name in GENERATORS else args.data
    train_path, valid_path = (data_directory / f"{name}_{s}.json" for s in ("train", "valid"))
    if name in GENERATORS:
        output_directory.mkdir(parents=True, exist_ok=True)
        rng = random.Random(0)
        for path, count in ((train_path, 20_000), (valid_path, 1000)):
            items = [GENERATORS[name](rng) for _ in range(12 if args.tiny else count)]
            path.write_text(json.dumps(items))
    argv = [f"--data={train_path}", f"--valid={valid_path}", f"--out={output_directory}"]
    argv += [f"--seed={seed}", "--device=cpu", "--overwrite"]
    start_time = runner.read_clock()
    run = train_graph.main(argv + (TINY_FLAGS.split() if args.tiny else []) + args.flags.split())
    seconds = runner.read_clock() - start_time

    assert isinstance(task := run.task, Texts)
    result = runner.summarize_outcome(run.model, task.evaluate(run.model, task.validation))
    del result["valid paths"]
    fixed = [
        100 * task.evaluate(run.model, task.validation, num_thoughts).is_correct.mean()
        for num_thoughts in range(1, run.model.config.max_thoughts + 1)
    ]
    result |= {"best fixed K": 1 + fixed.index(max(fixed)), "its accuracy": max(fixed)}
    return result | {"seconds": seconds, "accuracy by K": fixed}


def main(argv: list[str] | None = None) -> dict[str, list[Result]]:
    parser = runner.build_parser(__doc__)
    parser.add_argument("--data", type=Path, help="a directory of NAME_train.json, NAME_valid.json")
    parser.add_argument("--flags", default="", help='for train_graph.py, as in --flags="--heads 1"')
    args = parser.parse_args(argv)
    paths = sorted(args.data.glob("*_train.json")) if args.data else []
    if args.data and not paths:
        parser.error(f"--data {args.data} has no NAME_train.json")
    names = dict.fromkeys([*(path.name.removesuffix("_train.json") for path in paths), *GENERATORS])
    return runner.run_variants(
        runner.convert_to_filename(f"texts{args.flags}"), measure, names, args
    )


if __name__ == "__main__":
    main()
