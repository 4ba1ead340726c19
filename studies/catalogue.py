"""Every published attention in one study: python main.py compare --config studies/catalogue.py task=mlm"""

from harness.config.catalogue import CATALOGUE
from presets import code

get = code.get | {
    "seed": 5000,
    "seeds": 3,
    "floor": False,
    "arms": {
        "actual": {"attention_type": "actual"},
        "another initialisation": {"attention_type": "examples/controls.py:Redrawn"},  # a true tie, to show the noise
        **{name: {"attention_type": name} for name in CATALOGUE},
    },
}
