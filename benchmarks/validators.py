"""How well each label-free validator tracks accuracy, over the models in the folder of a `tcpl compare`."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import mean

from common import print_table
from scipy.stats import spearmanr

from tcpl_plugin.evaluation.validators import VALIDATOR_NAMES
from tcpl_plugin.workflows.comparing.compare import RESULT_FILE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", type=Path, help="its --out folder; with --snapshots, checkpoints are judged too")
    last_models, along_a_run = defaultdict(list), []
    for file in parser.parse_args().comparison.glob(f"*/*/*/{RESULT_FILE}"):
        result = json.loads(file.read_bytes())
        last_models[file.parts[-3:-1]].append(result)
        along_a_run += [[*result["snapshots"], result]] * bool(result["snapshots"])

    choices = {"Methods": list(last_models.values()), "Checkpoints": along_a_run}
    header, rows = ["Validator"], [[name] for name in VALIDATOR_NAMES]
    for title, groups in choices.items():
        if groups:
            header += [f"{title}: rank correlation", "points below the best"]
            for row, name in zip(rows, VALIDATOR_NAMES, strict=True):
                pairs = [[(model[name], model["accuracy"]) for model in group] for group in groups]
                row.append(f"{mean(spearmanr(group).statistic for group in pairs):.2f}")
                row.append(mean(max(accuracy for _, accuracy in group) - max(group)[1] for group in pairs))
    print_table(header, rows)


if __name__ == "__main__":
    main()
