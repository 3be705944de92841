from experiments import shift
from experiments.common.runner import Study, main
from experiments.shift import analysis, presets, stages

main(Study(str(shift.__doc__), presets.PRESETS, stages.train, stages.logits, analysis.all_tables, analysis.all_figures))
