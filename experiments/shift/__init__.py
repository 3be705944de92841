"""The TTA and distribution-shift study of Hekler et al. (2023), joined with ensembles."""
