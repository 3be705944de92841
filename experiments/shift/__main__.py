from experiments import shift
from experiments.common import runner
from experiments.shift import analysis, presets, stages

runner.main(str(shift.__doc__), presets.PRESETS, stages.train, stages.logits, analysis.analyse)
