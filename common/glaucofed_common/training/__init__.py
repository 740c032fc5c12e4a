"""The resumable round loop that every arm uses, with its checkpoints, schedule, callbacks and metrics."""
