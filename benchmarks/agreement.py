"""`python -m benchmarks.agreement STUDY`: a study of the catalogue beside the published effects and `judge`'s order."""

import argparse

from harness.errors import UserError
from harness.judge.agreement import count_concordant_pairs, describe_rank_correlation
from harness.judge.standing import read_catalogue_figures
from harness.report.rows import read_rows
from harness.report.study import Study


def describe_agreement(directory: str) -> list[str]:
    differences = {row.name: row.difference for row in read_rows(Study.open(directory)) if row.difference is not None}
    judged = {name: figures.difference for name, figures in read_catalogue_figures().items()}
    if not differences.keys() & judged.keys():
        raise UserError(f"{directory} has no finished arm that is named after an attention of the catalogue")
    baseline = {"actual": 0.0}
    concordant_count, pair_count = count_concordant_pairs(judged | baseline, differences | baseline)
    fraction = concordant_count / pair_count
    return [
        *describe_rank_correlation(differences),
        f"`judge` puts {concordant_count} of {pair_count} pairs ({fraction:.0%}) in this study's order.",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="the run_dir of `compare --config studies/catalogue.py`")
    try:
        print("\n".join(describe_agreement(parser.parse_args().study)))
    except UserError as error:
        parser.error(str(error))
