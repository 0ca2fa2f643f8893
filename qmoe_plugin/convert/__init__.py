"""Converting a checkpoint: the plan, the size budget, calibration and the job."""
