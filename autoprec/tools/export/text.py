"""The text that export adds to the doctor's: awkward rows for the ranges, and others for the check."""

from __future__ import annotations

from autoprec.tools.inspection.text import BUILT_IN, Pair

# The largest activations tend to come with very short inputs, very long ones, repetition and rare characters.
EXTREMES: tuple[Pair, ...] = (
    ("Hi", "Yes"),
    (" ".join(text for text, _ in BUILT_IN), " ".join(target for _, target in BUILT_IN)),
    ("no no no no no no no no no no ... ... ... !!!!!!!! 0000000000\n\n\n\n-------- ()()()", "no, no, no, no, no."),
    ("東京の天気は晴れです。Привет, как дела? ¿Dónde está la estación? ∑ x² ≤ 10⁹ 🙂", "Il fait beau à Tokyo."),
    ('{"id": 4071, "tags": ["a", "b"], "url": "https://example.com/p?q=1"}\n<td>N/A</td>\t| 3 | 4 |', "id = 4071"),
)

HELD_OUT: tuple[Pair, ...] = (
    (
        "Write a headline for this story. A night ferry with 312 passengers lost power near the island on "
        "Friday. Two tugs brought it into port by dawn, and nobody was hurt.",
        "Tugs rescue a drifting night ferry with 312 people on board, and all of them reach the port unhurt",
    ),
    (
        "A tank holds 450 litres and loses 18 litres an hour. After how many hours is it a fifth full? "
        "Think step by step.",
        "A fifth of 450 is 90, so it must lose 360 litres. 360 / 18 = 20, so the answer is 20 hours.",
    ),
    (
        "Translate to French: The library closes early on Mondays, so please return the maps before noon.",
        "La bibliothèque ferme tôt le lundi, alors merci de rendre les cartes avant midi.",
    ),
    (
        "Fix the bug.\n\nfor i in range(len(items) + 1):\n    print(items[i])\n",
        "The loop runs one step too far. Use range(len(items)), or loop over the items themselves.",
    ),
    (
        "Ana: Are we still on for Thursday?\nTom: Can't, dentist at 4. Friday?\nAna: OK, same place!\n"
        "What did they agree on?",
        "Ana and Tom will meet on Friday at the usual place, because Tom has to see the dentist on Thursday.",
    ),
    (
        "Why does bread go stale faster in the fridge than on the counter?",
        "Starch forms crystals again fastest just above freezing, which pushes water out and makes the crumb firm.",
    ),
)
