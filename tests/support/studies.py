"""Study settings that train in seconds."""

import glaucofed
from glaucofed_common.core.schema import merge_nested

TEST_SETTINGS = {
    "backbone": "test_resnet",
    "pretrained": False,
    "input_size": 32,
    "split": [2, 1, 1],
    "training": {"steps_per_round": 8, "learning_rate": 0.01, "most_passes_per_round": 3},
    "federation": {"rounds": 4},
    "finetuning": {"rounds": 1},
    "scoring": {"cdr_weight": 0, "mirror_average": False},
}


def create_test_study(**overrides):
    return glaucofed.Study.model_validate(merge_nested(TEST_SETTINGS, overrides))
