"""Verdicts that are known beforehand: python main.py judge --config studies/known_answers.py task=lm"""

from presets import DEFAULT

get = DEFAULT | {
    "seed": 300,
    "arms": {
        "key and value shift": {"attention_type": "kv_shift"},
        "in disguise": {"attention_type": "examples/controls.py:Disguised"},
    },
}
