"""What the commands need beside the method: checkpoints, files, reports and figures."""
