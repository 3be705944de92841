from experiments.common.runner import Study, main
from experiments.shift import sites
from experiments.shift.sites import analysis, figures, presets, stages

main(
    Study(
        str(sites.__doc__),
        presets.PRESETS,
        stages.train,
        stages.logits,
        analysis.by_site,
        figures.all_figures,
        analysis.summary,
    )
)
