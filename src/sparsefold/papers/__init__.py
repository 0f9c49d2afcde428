"""Reproductions of the experiments in the LeSITA paper and the EBT-LISTA poster."""

from pathlib import Path

from sparsefold.common.validation import require_choice
from sparsefold.files.atomic import PathLike
from sparsefold.papers import adaptivity, convergence, photometric_stereo, table1, table2
from sparsefold.papers.experiment import Experiment, ResultTable

EXPERIMENTS = {
    "lesita-table1": table1.run_experiment,
    "lesita-table2": table2.run_experiment,
    "ebt-convergence": convergence.run_experiment,
    "ebt-adaptivity": adaptivity.run_experiment,
    "ebt-photometric": photometric_stereo.run_experiment,
}


def run_experiment(
    name: str,
    output: PathLike,
    *,
    data: PathLike | None = None,
    quick: bool = False,
    seed: int = 0,
    device: str = "cpu",
) -> list[ResultTable]:
    """Run or resume the experiment `name`, and write its tables and plots under `output`."""
    require_choice(name, EXPERIMENTS, "experiment")
    experiment = Experiment(name, Path(output), Path(data) if data else None, quick, seed, device)
    tables = EXPERIMENTS[name](experiment)
    experiment.write_tables(tables)
    return tables
