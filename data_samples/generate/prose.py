"""Stories, sums, questions and agents' transcripts. The arithmetic and the answers are right."""

import json
import random

from data_samples.generate.grammar import WORDS, Grammar, expand, options

ENGLISH: Grammar = {
    "document": ["«paragraph*4»"],
    "paragraph": ["«sentence*7»\n\n"],
    "sentence": [
        "The «who» «did» «object» «where». ",
        "«When», one «quality» «who» «did» «object», and the «thing» grew «quality». ",
        "It was «quality» «where», though the «who» had never «did» «object». ",
        '"Who «did» «object»?" asked the «who». ',
        "Nobody «where» knew why «object» seemed so «quality». ",
    ],
    "object": options("the «thing»|one «quality» «thing»|the «who»'s «thing»|some «colour» «goods»"),
    "where": options("by the «thing»|near the «quality» «thing»|behind the «thing»|far beyond the «thing»"),
    "When": options("That morning|Later|At dusk|Years ago|After the rain|One evening|In spring"),
    "did": options(
        "found|watched|crossed|painted|remembered|followed|mended|opened|carried|left|admired|sold"
    ),
}

AGENT: Grammar = {
    "document": ["TASK: make «action»_«name» «action» the «name»\n«turn*6»DONE: changed «file»\n"],
    "turn": ["THOUGHT: «thought»\nACTION: «step»\n"],
    "thought": options(
        "I should look at the «name» first.|The «name» test may fail on an empty «name»."
        "|Now «action» the «name»."
    ),
    "step": [
        "open «file»\nOBSERVATION: «n» lines",
        "run tests -k «name»\nOBSERVATION: «n» passed, «n» failed",
        "search «action»_«name»\nOBSERVATION: «file»:«n»",
        "edit «file» line «n»\nOBSERVATION: saved",
    ],
    "file": ["src/«name»/«name».py"],
}


def mathematics(rng: random.Random) -> str:
    lines = []
    for _ in range(rng.randint(2, 12)):
        a, b, c = rng.randint(2, 19), rng.randint(2, 99), rng.randint(2, 99)
        x = rng.choice("xyzt")
        forms = [
            f"Solve ${a}{x} + {b} = {a * c + b}$. Then ${a}{x} = {a * c}$, so ${x} = {c}$.",
            f"Compute ${b} \\times {c} - {a} = {b * c} - {a} = {b * c - a}$.",
            f"Expand $({x} + {a})({x} + {b}) = {x}^2 + {a + b}{x} + {a * b}$.",
            f"If $f({x}) = {b}{x}^{{{a}}} + {c}$, then $f'({x}) = {a * b}{x}^{{{a - 1}}}$.",
            f"Simplify $\\frac{{{a * b * c}}}{{{b}}} = {a * c}$.",
        ]
        lines.append(rng.choice(forms))
    return "\n".join(lines) + "\n"


def grounded(rng: random.Random) -> str:
    facts = [
        (thing, rng.choice(WORDS["colour"]), rng.randint(2, 99), rng.choice(WORDS["goods"]))
        for thing in rng.sample(WORDS["thing"], rng.randint(3, 9))
    ]
    text = "Context:\n" + "".join(
        f"[{n}] The {colour} {thing} holds {count} {goods}.\n"
        for n, (thing, colour, count, goods) in enumerate(facts, 1)
    )
    for n in rng.sample(range(len(facts)), 2):
        thing, _, count, goods = facts[n]
        text += f"Question: How many {goods} are in the {thing}?\nAnswer: {count}, according to [{n + 1}].\n"
    return text


def tool_calls(rng: random.Random) -> str:
    turns = []
    for _ in range(rng.randint(1, 4)):
        action, name, key, number, found = expand("«action» «name» «name» «n» «n»", {}, rng).split()
        call = json.dumps({"name": f"{action}_{name}", "arguments": {key: int(number)}})
        turns += [
            ("user", f"Please {action} the {name} with {key} {number}."),
            ("assistant", f"<tool_call>{call}</tool_call>"),
            ("tool", json.dumps({name: int(found)})),
            ("assistant", f"The {name} is {found}."),
        ]
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)


def word_problem(rng: random.Random, steps: int) -> tuple[str, list[str], int]:
    """The question, its working and its answer."""
    who, goods, total = rng.choice(WORDS["who"]), rng.choice(WORDS["goods"]), rng.randint(20, 199)
    sentences, working = [f"A {who} has {total} {goods}."], []
    for _ in range(steps):
        change = rng.choice([-rng.randint(2, max(2, total // 2)), rng.randint(2, 60)]) if total > 4 else 40
        deed = rng.choice(["buys", "finds", "is given"] if change > 0 else ["sells", "loses", "gives away"])
        sentences.append(f"At the {rng.choice(WORDS['thing'])} the {who} {deed} {abs(change)}.")
        working.append(f"{total} {'+' if change > 0 else '-'} {abs(change)} = {total + change}")
        total += change
    return " ".join([*sentences, f"How many {goods} are left?"]), working, total


def reasoning(rng: random.Random) -> str:
    question, working, answer = word_problem(rng, rng.randint(2, 7))
    steps = "".join(f"Step {n}: {line}\n" for n, line in enumerate(working, 1))
    return f"{question}\n<think>\n{steps}</think>\nThe answer is {answer}.\n"
