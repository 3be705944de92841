from experiments import ensembles
from experiments.common.runner import Study, main
from experiments.ensembles import analysis, presets, stages

main(
    Study(
        str(ensembles.__doc__), presets.PRESETS, stages.train, stages.logits, analysis.all_tables, analysis.all_figures
    )
)
