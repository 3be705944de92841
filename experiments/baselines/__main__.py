from experiments import baselines
from experiments.baselines import analysis, estimate, figures, presets, stages
from experiments.common.runner import Study, main

main(
    Study(
        str(baselines.__doc__),
        presets.PRESETS,
        stages.train,
        stages.logits,
        analysis.all_tables,
        figures.all_figures,
        seeds=presets.SEEDS,
        announce=estimate.announce,
    )
)
