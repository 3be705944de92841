from experiments import ensembles
from experiments.common import runner
from experiments.ensembles import analysis, presets, stages

runner.main(str(ensembles.__doc__), presets.PRESETS, stages.train, stages.logits, analysis.analyse)
