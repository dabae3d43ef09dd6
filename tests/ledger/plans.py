"""The workflows and the faults that are drawn."""

BRANCHES = {
    "branches": ["charge", "limited", "charge"],
    "limited branches": ["limited"] * 3,
    "failing branches": ["fail once", "charge"],
}
FAMILIES = [
    *(
        "await",
        "await briefly",
        "await with a deadline",
        "await calls",
        "gather",
        "result",
        "spawn",
    ),
    *("map", "map briefly", "map briefly or not", "map calls", "each", "each briefly"),
]

LEAVES = [
    *["charge", "fail once", "nap"] * 3,
    *BRANCHES,
    "limited",
    "continue",
    "unstorable",
    "tip",
    "charge or not",
]
# The usual shapes are drawn more often: those that are undone when cancelled, and those that fail.
USUAL = [
    ["charge", "nap"],
    ["branches", "nap"],
    ["limited branches"],
    ["fail once"],
    ["charge", "fail once"],
    ["tip", "fail once"],
    ["charge or not", "charge"],
    ["charge", "continue", "charge", "fail once"],
]


def leaf_plan(rng):
    return rng.choice(USUAL) if rng.random() < 0.6 else rng.choices(LEAVES, k=rng.randint(1, 3))


def tree(rng, depth=2):
    if rng.random() < 0.05:  # a child that is soon removed, and has done what cannot be undone
        return [("await", [["tip", "fail once"]])]
    children = [
        tree(rng, depth - 1) if depth > 1 and rng.random() < 0.2 else leaf_plan(rng) for _ in "ab"
    ]
    before, after = (rng.choices(LEAVES, k=rng.choice([0, 0, 1])) for _ in "ab")
    return [*before, (rng.choice(FAMILIES), children), *(after or ["nap"] * rng.randrange(2))]


FAULTS = [
    *(None, None, "raise", "lost reply", "lost replies", "lost before", "lost"),
    *("timeout", "step timeout", "cancel", "lost, then cancel", "pause"),
]
