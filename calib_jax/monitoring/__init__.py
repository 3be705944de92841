"""Watching promises and calibration on a stream of labelled cases."""
